"""A model in forms that other tools read. Their libraries are imported only when needed.

dataframe.py           the nodes as a pandas frame
xgboost.py             makes an `xgboost.Booster`, and warns of what XGBoost cannot hold
xgboost_document.py    the model in XGBoost's format
xgboost_categories.py  how XGBoost numbers and stores categories
ubjson.py              the binary JSON in which XGBoost is given that document

Nothing here lists the objectives. Each objective's class, in `gpugbm/objectives`, gives its name in
XGBoost as `xgboost_objective`.
"""
