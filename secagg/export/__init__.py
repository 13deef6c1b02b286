"""A run's model in a form that runs without secagg."""
