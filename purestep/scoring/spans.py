"""Moved."""

from purestep.scoring.answers import score_extracted_answer

span_scores = score_extracted_answer  # SHIM
