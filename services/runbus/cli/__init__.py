"""The `runbus` command. It starts the services, which never import each other."""
