"""torchtune's stock recipes, run unmodified as a job."""
