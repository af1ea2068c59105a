"""Extractive question answering: which span of a context answers a question, if any?"""
