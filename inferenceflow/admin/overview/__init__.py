"""The front page: is all well, and are we making money? It reads no request or outcome."""
