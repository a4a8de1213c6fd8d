"""The commands that need a model. Those that take --submit load torch only to do the work."""
