"""Where images lie: in files, archives, Parquet tables or arrays. None of this imports torch."""
