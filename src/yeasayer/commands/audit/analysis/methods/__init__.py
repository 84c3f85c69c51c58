"""Published probing methods and user-supplied estimators, evaluated on the audit's folds."""
