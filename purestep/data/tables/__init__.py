"""How a data set is read: what the user states, the plan that results, and tables in every syntax."""
