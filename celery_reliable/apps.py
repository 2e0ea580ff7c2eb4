from django.apps import AppConfig
from django.core import checks


class CeleryReliableConfig(AppConfig):
    name = "celery_reliable"
    verbose_name = "Reliable tasks"

    def ready(self) -> None:
        from .checks import check_scheduler, check_stack
        from .conf import settings
        from .enqueue import lineage
        from .hooks import patch_celery
        from .project_checks import check_model_names, check_task_class, check_tenant_apps

        config = settings()  # a wrong setting stops every kind of process at start-up
        patch_celery()
        if config.key_scope or config.schemas_as_scopes:
            lineage.stamp_messages()
        for check in (check_stack, check_task_class, check_tenant_apps, check_model_names):
            checks.register(check)
        checks.register(check_scheduler, checks.Tags.database)
