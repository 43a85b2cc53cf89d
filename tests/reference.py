"""Every metric of docs/metrics.md in naive NumPy, from the formulas. It shares no code with the
package, and is slow on purpose: loops, whole covariance matrices and explicit projectors.

To add a metric, write one function and name it in its table, at the end of its section.
"""

import warnings
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations

import numpy as np
from numpy.linalg import norm
from scipy import stats
from scipy.special import softmax
from sklearn.covariance import ledoit_wolf
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier

NAN = float("nan")
EPS = np.finfo(np.float32).eps


def mean(values):
    values = list(values)
    return float(np.mean(values)) if values else NAN


def std(values):
    return float(np.std(values)) if values else NAN


def ratio(a, b):
    return a / b if b > 1e-12 else NAN


def cos(a, b):
    return ratio(a @ b, norm(a) * norm(b))


def rank(centred, uncentred):
    return int(np.sum(np.linalg.svd(centred, compute_uv=False) > EPS * norm(uncentred)))


# The data


@dataclass
class Class:
    """A class's samples, as one array for each of its (task, label) cells. Only DIL has several."""

    task: int
    label: int
    cells: list

    @cached_property
    def samples(self):
        return np.concatenate(self.cells)

    @cached_property
    def mean(self):
        return np.mean([cell.mean(0) for cell in self.cells], 0)

    @cached_property
    def has_variance(self):
        return len(self.samples) > 1

    @cached_property
    def covariance(self):
        """The covariance, divided by n.

        In DIL the cells weigh the same in the mean, but the samples weigh the same here.
        """
        residuals = self.samples - self.mean
        return residuals.T @ residuals / len(residuals)

    @cached_property
    def sample_covariance(self):
        """The covariance, divided by n − 1."""
        n = len(self.samples)
        return self.covariance * n / (n - 1)


class Case:
    """The keys of a features file, with tasks numbered from 0 and labels that index the head."""

    def __init__(self, arrays):
        self.scenario = str(arrays.get("scenario", "cil"))
        self.probe = str(arrays.get("probe", "converged"))
        self.probe_classes = str(arrays.get("probe_classes", "seen"))
        self.features = arrays["train_features"]
        self.x = self.features.astype(float)
        self.y, self.t = arrays["train_labels"], arrays["train_tasks"]
        self.test_x = np.asarray(arrays["test_features"], float)
        self.test_y, self.test_t = arrays["test_labels"], arrays["test_tasks"]
        self.test_predictions = arrays.get("test_predictions")
        self.weight = np.asarray(arrays["head_weight"], float)
        self.bias = arrays.get("head_bias", np.zeros(len(self.weight)))
        self.current = int(arrays.get("current_task", self.t.max()))
        self.tasks = tuple(range(self.t.max() + 1))
        self.past, self.seen = self.tasks[: self.current], self.tasks[: self.current + 1]
        self.future = self.tasks[self.current + 1 :]
        self.population_cells = self.split(True)
        self.is_observed = arrays.get("observed", True) & (self.t <= self.current)
        self.observed_cells = self.split(self.is_observed)

    def split(self, rows):
        return [
            Class(task, label, [self.x[rows & (self.t == task) & (self.y == label)]])
            for task in self.tasks
            for label in np.unique(self.y[rows & (self.t == task)])
        ]

    def cells(self, tasks, observed=False):
        cells = self.observed_cells if observed else self.population_cells
        return [cell for cell in cells if cell.task in tasks]

    def classes(self, tasks, observed=False):
        cells = self.cells(tasks, observed)
        if self.scenario != "dil":
            return cells
        return [
            Class(None, label, [cell.samples for cell in cells if cell.label == label])
            for label in sorted({cell.label for cell in cells})
        ]

    def observed(self, tasks):
        return self.classes(tasks, observed=True)

    def stored(self, cell):
        """Return what the buffer holds of a population cell, or None."""
        held = self.cells([cell.task], observed=True)
        return next((other for other in held if other.label == cell.label), None)

    def rivals(self, task):
        """Return the tasks whose classes compete for a sample of this one."""
        return (task,) if self.scenario == "til" else self.seen

    @cached_property
    def global_mean(self):
        return np.mean([c.mean for c in self.observed(self.seen)], 0)

    def centred(self, c, observed=False):
        """Return the centred mean μ̃ of a class of the population, or of the observed data."""
        if self.scenario == "til":
            return c.mean - np.mean([other.mean for other in self.cells([c.task], observed)], 0)
        return c.mean - self.global_mean

    def centred_observed(self, classes):
        return np.array([self.centred(c, observed=True) for c in classes])

    @cached_property
    def projector(self):
        """The projection P_S onto the active subspace, as a d × d matrix."""
        classes = self.observed(self.seen)
        centred = self.centred_observed(classes)
        basis = np.linalg.svd(centred)[2][: rank(centred, [c.mean for c in classes])]
        return basis.T @ basis


# Neural Collapse: functions of the observed classes of some tasks


def nc1_within(case, classes):
    return mean(np.trace(c.covariance) for c in classes if c.has_variance)


def nc1_ratio(case, classes):
    between = mean(norm(u) ** 2 for u in case.centred_observed(classes))
    return ratio(nc1_within(case, classes), between)


def nc1_papyan(case, classes):
    if np.isnan(nc1_ratio(case, classes)):
        return NAN
    within = np.mean([c.covariance for c in classes if c.has_variance], 0)
    between = np.mean([np.outer(u, u) for u in case.centred_observed(classes)], 0)
    return np.trace(within @ np.linalg.pinv(between, 1e-12)) / len(classes)


def cosines(case, classes):
    pairs = [
        p for p in combinations(classes, 2) if case.scenario != "til" or p[0].task == p[1].task
    ]
    return [cos(*case.centred_observed(pair)) for pair in pairs]


def nc2_cos_mean(case, classes):
    return mean(cosines(case, classes))


def nc2_cos_std(case, classes):
    return std(cosines(case, classes))


def cross_cosines(case, classes):
    """Return the cosines of the pairs across tasks that include one of these classes."""
    tasks = {c.task for c in classes}
    return [
        cos(*case.centred_observed([a, b]))
        for a, b in combinations(case.observed(case.seen), 2)
        if a.task != b.task and (a.task in tasks or b.task in tasks)
    ]


def nc2_cross_cos_mean(case, classes):
    return mean(cross_cosines(case, classes))


def nc2_cross_cos_std(case, classes):
    return std(cross_cosines(case, classes))


def nc2_norm_cv(case, classes):
    norms = [norm(u) for u in case.centred_observed(classes)]
    return ratio(std(norms), mean(norms)) if len(classes) > 1 else NAN


def nc3_distance(case, classes):
    def distance(head):
        w, u = case.weight[[c.label for c in head]], case.centred_observed(head)
        return norm(w * ratio(1, norm(w)) - u * ratio(1, norm(u)))

    if case.scenario != "til":
        return distance(classes)
    tasks = {c.task for c in classes}
    return mean(distance([c for c in classes if c.task == task]) for task in tasks)


def nc3_cos(case, classes):
    return mean(cos(case.weight[c.label], case.centred(c, observed=True)) for c in classes)


def means_rank(case, classes):
    return rank(case.centred_observed(classes), [c.mean for c in classes])


def means_rank_global(case, classes):
    means = np.array([c.mean for c in classes])
    return rank(means - case.global_mean, means)


def mean_norm_observed(case, classes):
    return mean(norm(u) for u in case.centred_observed(classes))


OF_OBSERVED = [
    nc1_within,
    nc1_ratio,
    nc1_papyan,
    nc2_cos_mean,
    nc2_cos_std,
    nc2_norm_cv,
    nc3_distance,
    nc3_cos,
    means_rank,
    mean_norm_observed,
]
OF_OBSERVED_IN_TIL = [nc2_cross_cos_mean, nc2_cross_cos_std]


# The population: functions of the cells of any tasks


def mean_norm_population(case, classes):
    return mean(norm(case.centred(c)) for c in classes)


def projection_norm(case, cells):
    if not case.projector.any():
        return NAN
    return mean(norm(case.projector @ case.centred(c)) for c in cells)


def projection_norm_authors(case, cells):
    if not case.projector.any():
        return NAN
    norms = []
    for cell in cells:
        of_task = [other.mean for other in cells if other.task == cell.task]
        if len(of_task) > 1:
            norms.append(norm(case.projector @ (cell.mean - np.mean(of_task, axis=0))))
    return mean(norms)


def nc5_cos(case, cells):
    observed = case.observed(case.seen)
    return mean(abs(cos(c.mean, other.mean)) for c in cells for other in observed)


OF_ANY_TASK = [projection_norm, projection_norm_authors, nc5_cos]


# The population: functions of the cells of past tasks


def pairs_within_a_task(cells):
    return [(a, b) for a, b in combinations(cells, 2) if a.task == b.task]


def snr(case, cells):
    return mean(
        ratio(norm(a.mean - b.mean) ** 2, np.trace(a.covariance + b.covariance))
        for a, b in pairs_within_a_task([c for c in cells if c.has_variance])
    )


def variance_ratio(case, cells):
    def centre(c):
        return np.mean([o.mean for o in cells if case.scenario != "til" or o.task == c.task], 0)

    return ratio(nc1_within(case, cells), mean(norm(c.mean - centre(c)) ** 2 for c in cells))


def inactive_ratio(case, cells):
    active = case.projector
    inactive = np.eye(len(active)) - active
    if np.allclose(inactive, 0):
        return NAN
    centred = [case.centred(c) for c in cells]
    return mean(ratio(norm(inactive @ u), norm(active @ u)) for u in centred)


def mixture_weight(case, cells):
    def weight(a, b):
        true, estimate = a.mean - b.mean, case.stored(a).mean - case.stored(b).mean
        return ratio(true @ estimate, norm(estimate) ** 2)

    return mean(weight(a, b) for a, b in pairs_within_a_task([c for c in cells if case.stored(c)]))


def mean_gap(case, cells):
    return mean(norm(c.mean - case.stored(c).mean) for c in cells if case.stored(c))


def cov_gap(case, cells):
    return mean(
        norm(c.sample_covariance - case.stored(c).sample_covariance)
        for c in cells
        if case.stored(c) and case.stored(c).has_variance
    )


def cov_rank_population(case, cells):
    return mean(rank(c.samples - c.mean, c.samples) for c in cells if c.has_variance)


def cov_rank_observed(case, cells):
    return cov_rank_population(case, [case.stored(c) for c in cells if case.stored(c)])


OF_PAST = [
    snr,
    variance_ratio,
    inactive_ratio,
    mixture_weight,
    mean_gap,
    cov_gap,
    cov_rank_observed,
    cov_rank_population,
]


# Accuracy: functions that label one task's test samples, or give None


def nearest(x, classes, covariance=None):
    precision = np.eye(x.shape[1]) if covariance is None else np.linalg.pinv(covariance, 1e-10)
    distances = [np.sum((x - c.mean) @ precision * (x - c.mean), 1) for c in classes]
    return np.array([c.label for c in classes])[np.argmin(distances, 0)]


def head_accuracy(case, task, x):
    if case.test_predictions is not None:
        return case.test_predictions[case.test_t == task]
    labels = np.array([c.label for c in case.classes(case.rivals(task))])
    return labels[np.argmax(x @ case.weight[labels].T + case.bias[labels], 1)]


@cache
def fit_probe(case, tasks, probe=None):
    """Return the probe's prediction function, and whether the fit converged."""
    every = case.probe_classes == "all" and case.scenario != "til"
    rows = np.isin(case.t, case.tasks if every else tasks)
    x, y = case.features[rows], case.y[rows]  # an unconverged fit depends on their precision
    if len(set(y)) < 2:
        return None, NAN
    centre, scale, model = 0, 1, LogisticRegression(C=100)
    if (probe or case.probe) == "authors":
        model.set_params(C=10, max_iter=5000)
    elif case.probe == "converged":
        centre, scale = x.mean(0), np.sqrt(np.mean(norm(x - x.mean(0), axis=1) ** 2))
        model.set_params(solver="newton-cg", tol=1e-10, max_iter=1000)
    with warnings.catch_warnings(action="ignore"):  # also of a line search at the minimum
        model.fit((x - centre) / scale, y)
    return lambda x: model.predict((x - centre) / scale), model.n_iter_[0] < model.max_iter


def probe_accuracy(case, task, x):
    predict, _ = fit_probe(case, case.rivals(task))
    return predict(x) if predict else None


def probe_converged(case):
    flags = [float(fit_probe(case, case.rivals(task))[1]) for task in case.seen]
    return min((flag for flag in flags if not np.isnan(flag)), default=NAN)


def shared_covariance(classes):
    return np.mean([c.sample_covariance for c in classes if c.has_variance], 0)


def buffer_classes(case, task):
    """Return the observed classes that compete in this task, or None if one has no mean."""
    classes = case.observed(case.rivals(task))
    return classes if len(classes) == len(case.classes(case.rivals(task))) else None


def lda_population(case, task, x):
    classes = case.classes(case.rivals(task))
    return nearest(x, classes, shared_covariance(classes))


def lda_population_means(case, task, x):
    return nearest(x, case.classes(case.rivals(task)))


def lda_pseudo_labels(case, task, x):
    if not (classes := buffer_classes(case, task)):
        return None
    population = case.x[np.isin(case.t, case.rivals(task))]
    labels = nearest(population, classes)
    claimed = {label: Class(task, label, [population[labels == label]]) for label in set(labels)}
    return nearest(x, [claimed.get(c.label, c) for c in classes])


def lda_clustered_means(case, task, x):
    if not (classes := buffer_classes(case, task)):
        return None
    population = case.x[np.isin(case.t, case.rivals(task))]
    means = np.array([c.mean for c in classes])
    basis = np.linalg.svd(means - means.mean(0))[2][: rank(means - means.mean(0), means)]
    points, centres = population @ basis.T, means @ basis.T
    for _ in range(100):
        owners = norm(points[:, None] - centres, axis=2).argmin(1)
        before = centres.copy()
        for k in set(owners):
            centres[k] = points[owners == k].mean(0)
        if (before == centres).all():
            break
    clusters = {k: Class(task, classes[k].label, [population[owners == k]]) for k in set(owners)}
    return nearest(x, [clusters.get(k, c) for k, c in enumerate(classes)])


def knn_accuracy(case, task, x):
    rows = np.isin(case.t, case.rivals(task))
    model = KNeighborsClassifier(min(20, rows.sum()), metric="cosine")
    return model.fit(case.x[rows], case.y[rows]).predict(x)


def probe_all_accuracy(case, task, x):
    predict, _ = fit_probe(case, (task,) if case.scenario == "til" else case.tasks)
    return predict(x) if predict else None


def probe_authors_accuracy(case, task, x):
    predict, _ = fit_probe(case, case.rivals(task), "authors")
    return predict(x) if predict else None


def entropy(case, tasks):
    def of_sample(x, task):
        rivals = case.rivals(min(task, case.current))
        labels = [c.label for c in case.classes(rivals)]
        p = softmax(case.weight[labels] @ x + case.bias[labels])
        return ratio(stats.entropy(p), np.log(len(labels)))

    return mean(of_sample(x, t) for x, t in zip(case.x, case.t, strict=True) if t in tasks)


def lda_buffer(case, task, x):
    classes = buffer_classes(case, task)
    if not classes or not any(c.has_variance for c in classes):
        return None
    varied = [c for c in classes if c.has_variance]
    n = sum(len(c.samples) for c in varied)
    # Weighted so that their second moment, which Ledoit–Wolf shrinks, is the shared covariance.
    residuals = [
        (c.samples - c.mean) * np.sqrt(n / len(varied) / (len(c.samples) - 1)) for c in varied
    ]
    return nearest(x, classes, ledoit_wolf(np.concatenate(residuals), assume_centered=True)[0])


def lda_buffer_means(case, task, x):
    classes = buffer_classes(case, task)
    return nearest(x, classes) if classes else None


ACCURACIES = [
    head_accuracy,
    probe_accuracy,
    lda_population,
    lda_population_means,
    lda_pseudo_labels,
    lda_buffer,
    lda_buffer_means,
    lda_clustered_means,
]


def accuracy(case, task, classifier):
    rows = case.test_t == task
    predictions = classifier(case, task, case.test_x[rows])
    return NAN if predictions is None else 100 * mean(predictions == case.test_y[rows])


def nc4_agreement(case, task):
    classes, x = case.observed(case.rivals(task)), case.test_x[case.test_t == task]
    if len(classes) < 2 or {c.label for c in case.classes([task])} - {c.label for c in classes}:
        return NAN
    return mean(head_accuracy(case, task, x) == nearest(x, classes))


# Over a run


def forgetting(matrix):
    """Return the forgetting overall and by task. matrix[i][j] is task j's accuracy after task i."""
    drops = {j: matrix[j][j] - matrix[-1][j] for j in range(len(matrix) - 1)}
    return drops | {None: mean(drops.values())}


def peak_forgetting(matrix):
    drops = {j: max(row[j] for row in matrix[j:]) - matrix[-1][j] for j in range(len(matrix) - 1)}
    return drops | {None: mean(drops.values())}


def incremental_accuracy(matrix):
    return mean(mean(row) for row in matrix)


def pooled_accuracy(case, classifier):
    """Return the percentage of all test samples of the seen tasks that are labelled correctly."""
    correct = []
    for task in case.seen:
        rows = case.test_t == task
        if (predictions := classifier(case, task, case.test_x[rows])) is None:
            return NAN
        correct += list(predictions == case.test_y[rows])
    return 100 * mean(correct)


def task_confusion(case, classifier):
    """Return the share of task i's test samples that are given a class of task j, at [i][j]."""
    labels = [set(case.y[case.t == task]) for task in case.seen]
    given = [classifier(case, task, case.test_x[case.test_t == task]) for task in case.seen]
    return [[mean(label in own for label in row) for own in labels] for row in given]


def forgetting_parts(cases):
    """Return the three parts by (name, task), from the cases at each task's end."""

    def p(f, k, j):
        case, rows = cases[f], cases[f].test_t == j
        predict, _ = fit_probe(case, (j,) if case.scenario == "til" else tuple(range(k + 1)))
        return 100 * mean(predict(case.test_x[rows]) == case.test_y[rows])

    last, values = len(cases) - 1, {}
    for j in range(last):
        shallow = accuracy(cases[j], j, head_accuracy) - accuracy(cases[last], j, head_accuracy)
        values["forgetting_features", j] = p(j, j, j) - p(last, j, j)
        values["forgetting_competition", j] = p(last, j, j) - p(last, last, j)
        values["forgetting_head", j] = shallow - (p(j, j, j) - p(last, last, j))
    for name in ("forgetting_features", "forgetting_competition", "forgetting_head"):
        values[name, None] = mean(values[name, j] for j in range(last))
    return values


def cka(cases):
    """Return the CKA overall and by past task, as a normalised HSIC, from each task's case."""

    def hsic(a, b):
        centring = np.eye(len(a)) - 1 / len(a)
        return np.trace(a @ a.T @ centring @ b @ b.T @ centring)

    values = {}
    for j in range(len(cases) - 1):
        a, b = (case.test_x[case.test_t == j] for case in (cases[j], cases[-1]))
        values[j] = hsic(a, b) / np.sqrt(hsic(a, a) * hsic(b, b))
    return values | {None: mean(values.values())}


def corrected_statistics(cases):
    """Return the corrected head's means, shared covariance and shapes, as docs/er-keep.md has them.

    The cases hold the features of the same samples at the end of each task. A cell's shape is the
    part of its covariance that lies along its 16 principal axes.
    """
    means, covariance, missed = np.zeros((0, cases[0].x.shape[1])), 0, 0
    shapes = []
    for task, case in enumerate(cases):
        if task:
            current, stored = case.t == task, case.is_observed & (case.t < task)
            weights = current / current.sum() + stored * 1.5 / (stored.sum() + 300)
            old, new = cases[task - 1].x, case.x
            variance = np.cov(old.T, aweights=weights, bias=True).diagonal().mean()
            drift = Ridge(1e-3 * variance).fit(old, new - old, weights / weights.sum())
            matrix, error = np.eye(len(drift.coef_)) + drift.coef_, new - old - drift.predict(old)
            means = means + drift.predict(means)
            covariance = matrix @ covariance @ matrix.T
            shapes = [matrix @ shape @ matrix.T for shape in shapes]
            residual = np.cov(error.T, aweights=weights, bias=True)
            covariance += residual / 2
            missed = max(missed, residual.trace() / new[current | stored].var(0).sum())
            if new.shape[1] < 128 and missed > 0.05:
                pairs = sorted(set(zip(case.t[stored], case.y[stored], strict=True)))
                means += [error[stored & (case.t == t) & (case.y == y)].mean(0) for t, y in pairs]
        cells = case.cells([task])
        for cell in cells:
            values, vectors = np.linalg.eigh(cell.covariance)
            shapes.append(vectors[:, -16:] * values[-16:] @ vectors[:, -16:].T)
        rests = [c.covariance - shape for c, shape in zip(cells, shapes[len(means) :], strict=True)]
        own = np.average(rests, 0, [len(c.samples) for c in cells])
        covariance = (len(means) * covariance + len(cells) * own) / (len(means) + len(cells))
        means = np.vstack([means, *(c.mean for c in cells)])
    return means, covariance, np.array(shapes)


# All of them, by (name, task), where the task is None for an overall value


def during_training(arrays):
    """Return the values that a run logs every `nc_every` steps."""
    case, values = Case(arrays), {}
    for metric in OF_OBSERVED + (OF_OBSERVED_IN_TIL if case.scenario == "til" else []):
        for task, tasks in [(None, case.seen), *((task, [task]) for task in case.seen)]:
            classes = case.observed(tasks)
            values[metric.__name__, task] = metric(case, classes) if classes else NAN
    values["means_rank_global", None] = means_rank_global(case, case.observed(case.seen))
    shares = {("nc4_agreement", task): nc4_agreement(case, task) for task in case.seen}
    overall = mean(share for share in shares.values() if not np.isnan(share))
    return values | shares | {("nc4_agreement", None): overall}


def of_any_task(arrays):
    """Return the values that `track_population` adds to those of `during_training`."""
    case, values = Case(arrays), {}
    ages = {"past": case.past, "current": [case.current], "future": case.future}
    for metric in OF_ANY_TASK:
        values[metric.__name__, None] = metric(case, case.cells(case.tasks))
        for task in case.tasks:
            values[metric.__name__, task] = metric(case, case.cells([task]))
        for age, tasks in ages.items():
            values[f"{metric.__name__}_{age}", None] = metric(case, case.cells(tasks))
    return values


def analyze(arrays):
    """Return the values that a run logs at a task's end, except those that need earlier tasks."""
    case, values = Case(arrays), during_training(arrays) | of_any_task(arrays)
    values["mean_norm_population", None] = mean_norm_population(case, case.classes(case.seen))
    for task in case.seen:
        values["mean_norm_population", task] = mean_norm_population(case, case.cells([task]))
    for metric in OF_PAST:
        values[metric.__name__, None] = metric(case, case.cells(case.past))
        for task in case.past:
            values[metric.__name__, task] = metric(case, case.cells([task]))
    for classifier in ACCURACIES:
        by_task = {
            (classifier.__name__, task): accuracy(case, task, classifier) for task in case.seen
        }
        values |= by_task | {(classifier.__name__, None): mean(by_task.values())}
    values["head_pooled_accuracy", None] = pooled_accuracy(case, head_accuracy)
    values["probe_pooled_accuracy", None] = pooled_accuracy(case, probe_accuracy)
    for age, tasks in {"past": case.past, "current": [case.current], "future": case.future}.items():
        values[f"entropy_{age}", None] = entropy(case, tasks)
    return values | {("probe_converged", None): probe_converged(case)}


# Classifiers on frozen features. `tasks` lists each task's (features, labels), and the result is
# the (n, labels) scores of `x` after the last of them.


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def rows_by_label(tasks):
    features, labels = (np.concatenate(parts) for parts in zip(*tasks, strict=True))
    return [features[labels == label] for label in range(labels.max() + 1)]


def ncm_scores(tasks, x):
    return unit(x) @ unit(np.array([rows.mean(0) for rows in rows_by_label(tasks)])).T


def gaussian_scores(tasks, x):
    columns = []
    for rows in map(unit, rows_by_label(tasks)):
        covariance = np.cov(rows.T)
        covariance += np.diag(covariance).mean() * np.eye(len(covariance))
        deviations = np.sqrt(np.diag(covariance))
        precision = np.linalg.inv(covariance / np.outer(deviations, deviations))
        columns.append([-gap @ precision @ gap / 2 for gap in unit(x) - rows.mean(0)])
    return np.array(columns).T


def ridge_fit(features, targets, penalty):
    gram = features.T @ features + penalty * np.eye(features.shape[1])
    return np.linalg.solve(gram, features.T @ targets)


def ridge_penalty(features, labels, order):
    """Choose λ by seventeen solves, each on the first 80% of one task's rows in this order."""
    fitted, held_out = np.split(order, [int(0.8 * len(order))])
    targets, penalties, errors = np.eye(labels.max() + 1)[labels], 10.0 ** np.arange(-8, 9), []
    for penalty in penalties:
        weight = ridge_fit(features[fitted], targets[fitted], penalty)
        errors.append(np.mean((features[held_out] @ weight - targets[held_out]) ** 2))
    return penalties[np.argmin(errors)]


def ridge_scores(tasks, x, order):
    """Return ridge regression's scores. `order` shuffles the last task's rows."""
    features, labels = (np.concatenate(parts) for parts in zip(*tasks, strict=True))
    targets = np.eye(labels.max() + 1)[labels]
    return x @ ridge_fit(features, targets, ridge_penalty(*tasks[-1], order))


def ranpac_scores(tasks, x, order, projection):
    expanded = [(np.maximum(features @ projection, 0), labels) for features, labels in tasks]
    return ridge_scores(expanded, np.maximum(x @ projection, 0), order)
