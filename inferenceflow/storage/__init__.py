"""Django storages for tenants' files."""
