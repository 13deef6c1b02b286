"""The sites as a blind judge: they compute the sketches' inner products on secret shares.

`trial.py` has what all parties work out alike, and a dealer's part. `juror.py` is a juror's part,
`findings.py` is what the coordinator makes of the answers, and `judge.py` fits it into a round.
"""
