"""A model in forms that other tools read. Their libraries are imported only when needed.

dataframe.py           the nodes as a pandas frame
onnx.py                makes an `onnx.ModelProto`: the link, the outputs and the metadata
onnx_inputs.py         its inputs, and how categories become codes
onnx_trees.py          the trees as the attributes of ONNX's operator
onnx_graph.py          adds operators to a model, and names their results
xgboost.py             makes an `xgboost.Booster`, and warns of what XGBoost cannot hold
xgboost_document.py    the model in XGBoost's format
xgboost_categories.py  how XGBoost numbers and stores categories
ubjson.py              the binary JSON in which XGBoost is given that document

Nothing here lists the objectives. Each objective's class, in `gpugbm/objectives`, gives its name in
XGBoost as `xgboost_objective`.
"""
