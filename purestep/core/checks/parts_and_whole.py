"""Former names."""

from purestep.core.checks.batch_independence import BatchIndependentMode
from purestep.core.checks.term_combination import (
    Combination,
    collapse_terms,
    combine_parts,
    find_readings,
    list_stated_terms,
    sum_terms,
)
from purestep.core.checks.term_combination import Part as Part  # SHIM
from purestep.core.checks.term_combination import as_floats as as_floats  # SHIM
from purestep.core.checks.term_combination import likeliest_readings as likeliest_readings  # SHIM
from purestep.core.checks.term_combination import rounding_tolerance as rounding_tolerance  # SHIM

HeldStill = BatchIndependentMode  # SHIM
Verdict = Combination  # SHIM
collapsed = collapse_terms  # SHIM
combine = combine_parts  # SHIM
judge = find_readings  # SHIM
stated_terms = list_stated_terms  # SHIM
value_of = sum_terms  # SHIM
