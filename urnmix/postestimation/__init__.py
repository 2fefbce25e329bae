"""Analyses of fitted clusters: descriptions, prevalence, outcomes and effects."""
