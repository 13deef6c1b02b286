"""Each party's folder and store, provisioning, and a federation in one process."""
