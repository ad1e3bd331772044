"""A mistake becomes a rule, a guard and a case. A new model shows which of them can go."""
