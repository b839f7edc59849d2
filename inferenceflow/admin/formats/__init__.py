"""How the admin writes dates, in the layout that `FORMAT_MODULE_PATH` asks for."""
