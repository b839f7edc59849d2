"""The admin's date formats, in the layout that `FORMAT_MODULE_PATH` requires."""
