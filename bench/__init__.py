"""Times gpugbm beside XGBoost and LightGBM. Run ``python -m bench --help`` in a checkout."""
