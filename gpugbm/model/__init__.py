"""A trained model, and what is done with one. Users reach it through `gpugbm.Booster`.

model.py            `Model`: the trees, the schema and the link, for the rest of gpugbm to use
tree.py             one tree, as arrays with an entry for each node
prediction.py       predictions, SHAP values and leaf indices for the user's rows
blocks.py           feeds a table's rows to the kernels, a block at a time
few_rows.py         the short way for one row, or a few
forest.py           packs the trees into the layout that the prediction kernels read
scan_tables.py      another layout, for large batches on a CPU
gpu_copies.py       keeps the packed trees on each GPU between calls
shap_paths.py       the tables that the TreeSHAP kernel reads besides
shap_values.py      runs that kernel, and arranges interaction values as matrices
result_memory.py    refuses a result that is too large for memory
model_file.py       the JSON file that `Booster.save` writes, and the checks on reading one
column_entries.py   the schema in that file
format_1.py         reads the file's first version
fit_record.py       what a model remembers of its fit: the parameters and the metrics' values
checkpoint_file.py  a checkpoint's file, which `Booster.load` reads too
fold_models.py      the folds' models as one, and their mean
class_labels.py     class labels, for those files and for the fingerprint
scalars.py          dates, long integers and other single values, as exact JSON
"""
