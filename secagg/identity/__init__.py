"""Who a party is: tokens, the roots that vouch for them, and their evidence."""
