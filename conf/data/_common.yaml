# The keys of every source. null is the source's own default: see docs/data.md.
rows: null # keep only the first rows
standardize: null # centre and scale columns; on, except for LIBSVM and synthetic data
intercept: null # append a column of ones; on, except for LIBSVM, synthetic data and networks
holdout: null # fraction of rows held out; 0, or for networks the official test split or 0.2
seed: 0 # picks the held-out rows, and draws synthetic data
