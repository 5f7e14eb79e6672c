# Your own LIBSVM, CSV, TSV, Parquet, Excel, ARFF or NPZ file.
defaults: [_common, _self_]

name: file
path: null # required
target: null # a column's name, or its position from 0; the last column by default
format: null # libsvm, csv, parquet, excel, arff or npz; found from the file by default
sparse: null # true or false; by default sparse files stay sparse unless over a third is non-zero
features: null # LIBSVM: the width, where the last features never appear
sheet: null # Excel: the sheet's name, where several hold cells

# Tables. Columns are given by name or position.
categorical: [] # columns to encode as categories, whatever they hold
drop: [] # columns to leave out
missing: [NA, N/A, n/a, "#N/A", "NULL", "null", "?"] # text or numbers that stand for an empty cell

# Text tables; sheets take header, skip and decimal. null is found from the file.
delimiter: null # comma, semicolon, tab, whitespace, or the character itself
header: null # whether the first row names the columns
skip: null # lines above the table
decimal: null # point or comma
encoding: utf-8-sig # UTF-8, with or without a byte-order mark
