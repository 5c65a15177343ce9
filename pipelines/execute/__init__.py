"""Run a job's stages: the Beam graph, its runners and the local pool. Only this package imports Beam."""
