"""DVC: the data's version, the pipeline's lock file, and the remote."""
