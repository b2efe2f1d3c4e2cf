"""Times gpugbm beside its *peers*, XGBoost, LightGBM and oneDAL. Run ``python -m bench --help``.

A *workload* is a shape of data with the settings to fit it, and a *problem* is a workload with its
rows. A *study* is one experiment. It yields *records*: dicts that are printed and saved as JSON.

studies.py, options.py     the list of studies, how one is run, and what a run may vary
workloads.py               the workloads; their rows come from generators.py or frames.py
libraries.py, settings.py  how each library is fitted, with equal settings
trial.py                   times fits in turns, with clock.py and memory.py
compare.py, curves.py, real_frames.py, stages.py, startup.py, sweep.py, cluster/
                           the measurements themselves
league.py                  the search beside CatBoost, with a command line of its own
prediction.py              batches and single rows beside oneDAL and ONNX Runtime, likewise
tables.py, plots.py        records as text, and as figures
machine.py, processes.py   describe the hardware, and run a study in a new process
"""
