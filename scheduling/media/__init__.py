"""Images and PDFs: decoding them in a sandbox, and storing them for as long as their job runs."""
