"""The machine: probe (facts), diagnose (facts to findings), select, monitors and chip figures."""
