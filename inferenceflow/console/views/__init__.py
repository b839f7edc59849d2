"""The console's pages, a module for each topic."""
