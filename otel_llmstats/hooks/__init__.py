"""The only patches of the standard library. Each module has `install` and `uninstall`."""
