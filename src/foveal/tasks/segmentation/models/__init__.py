"""Networks that give logits for each pixel."""
