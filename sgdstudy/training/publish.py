def assess(run, study, exact_curve):
    pass


def publish(run, board, report):
    pass
