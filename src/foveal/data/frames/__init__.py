"""pandas DataFrames and Hugging Face data sets. Neither library is imported here."""
