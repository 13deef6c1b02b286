"""How organisations and parties get their keys, vouch for each other and agree on a plan."""
