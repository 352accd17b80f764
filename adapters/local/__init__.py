"""The keyless model, which runs in this process behind the scheme `local://`."""
