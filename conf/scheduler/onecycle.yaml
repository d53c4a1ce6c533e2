name: onecycle
