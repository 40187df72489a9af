# Application servers and a task queue, one for each way of starting workers. uWSGI is compiled.
run_once servers install_into .venv celery granian hypercorn sanic uwsgi
