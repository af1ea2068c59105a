from purestep.store.metric_writers import Point as Point  # SHIM
from purestep.store.metric_writers import Writer as Writer  # SHIM
from purestep.store.metric_writers import add_group_names
from purestep.store.metric_writers import open_writers as open_writers  # SHIM

grouped = add_group_names  # SHIM
