"""Cross-validation and tuning. It runs on the client, and hands the ranks one job at a time.

cross_validation.py  `cv`, and the `CrossValidator` that bins and splits once for many estimators
fold_rules.py        turns the `folds` and `groups` arguments into a rule for the ranks
search.py            `GBMSearchCV`, with its results and the methods that it delegates
candidates.py        what a search tries: a grid, or the built-in candidates
race.py              runs the candidates in turn, each against the best so far
"""
