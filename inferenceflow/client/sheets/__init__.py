"""CSV and text files: a row becomes a request, and its answer is written back beside it."""
