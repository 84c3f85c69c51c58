"""The evaluation of repairs on held-out groups, and the rule files that deploy them."""
