def huge_cases(*a):
    return []
