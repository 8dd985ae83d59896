"""Networks, their weights and their export. Only this package imports torchtune."""
