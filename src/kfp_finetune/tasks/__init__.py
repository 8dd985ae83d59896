"""What a step hands to the ranks of a job, and the records that they share."""
