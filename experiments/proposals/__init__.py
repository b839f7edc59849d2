"""An experiment on a rented GPU: written down, checked and approved before money is spent."""
