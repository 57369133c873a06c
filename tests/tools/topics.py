"""A clause's topic is the part of its id before the dot."""

TITLES = {}


def by_topic(clauses):
    """Clauses under their topic's title: the topics above in reading order, then any other."""
    groups = {title: [] for title in TITLES.values()}
    for clause in clauses:
        topic = clause.id.partition(".")[0]
        groups.setdefault(TITLES.get(topic, topic.replace("-", " ").capitalize()), []).append(clause)
    return {title: group for title, group in groups.items() if group}
