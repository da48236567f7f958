"""Photos that each have a mask: an image whose pixels are classes."""
