"""Users' workflow code on its private event loop: commands, the journal and replay."""
