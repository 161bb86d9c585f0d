"""The parts of `callmesh dev`: reloading a service after an edit, and the data that it keeps."""
