"""The ClientApp that a site runs in an experiment. Installed as secagg_clients."""
