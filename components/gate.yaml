# PIPELINE DEFINITION
# Name: gate
# Description: Compare a tuned model with whatever it would replace, and check its floors.
# Inputs:
#    annotations: str [Default: '']
#    benchmarks: str [Default: '']
#    compare_published: bool [Default: True]
#    confidence: float [Default: 0.95]
#    cpu: str [Default: '']
#    data: str
#    deadline_hours: float [Default: 72.0]
#    env: str [Default: '']
#    evaluation: str
#    extra_metrics: str [Default: '']
#    extra_resources: str [Default: '']
#    fs_group: str [Default: 'auto']
#    gate_metric: str [Default: 'auto']
#    gpu_resource: str [Default: 'nvidia.com/gpu']
#    gpus_per_node: str [Default: 'auto']
#    grader: str [Default: '']
#    grader_seconds: float [Default: 60.0]
#    guard_dataset: str [Default: '']
#    image: str [Default: '']
#    image_pull_secrets: str [Default: '']
#    job_kind: str [Default: 'auto']
#    labels: str [Default: '']
#    launcher: str [Default: 'torchrun']
#    max_forgetting: float [Default: 0.05]
#    max_restarts: int [Default: 3.0]
#    memory: str [Default: '']
#    model: str
#    name: str
#    node_selector: str [Default: '']
#    num_nodes: int [Default: 1.0]
#    orphan_minutes: float [Default: 10.0]
#    output: str [Default: '']
#    pod_patch: str [Default: '']
#    priority_class: str [Default: '']
#    procs_per_node: str [Default: 'auto']
#    pvc_name: str [Default: 'kfp-finetune']
#    queue: str [Default: '']
#    require: str [Default: '']
#    run_id: str [Default: '']
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    service_account: str [Default: '']
#    shm_size: str [Default: '8Gi']
#    stall_minutes: float [Default: 30.0]
#    start_minutes: float [Default: 60.0]
#    stop_seconds: int [Default: 120.0]
#    tolerations: str [Default: '']
#    training: str
#    training_runtime: str [Default: 'kfp-finetune']
# Outputs:
#    gate: str
components:
  comp-gate:
    executorLabel: exec-gate
    inputDefinitions:
      parameters:
        annotations:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        benchmarks:
          defaultValue: ''
          description: 'lm-eval tasks to run on both models: names, or task YAML files
            or folders. Each figure is reported as TASK/METRIC. It needs the extra
            benchmarks.'
          isOptional: true
          parameterType: STRING
        compare_published:
          defaultValue: true
          description: 'Replace a model only by one that is shown to be better: true
            or false.'
          isOptional: true
          parameterType: BOOLEAN
        confidence:
          defaultValue: 0.95
          description: 'How sure it must be that a model is better or worse: 0.5 to
            0.999. 0: compare the bare figures.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        cpu:
          defaultValue: ''
          description: CPUs that each pod requests, such as 8 or 500m.
          isOptional: true
          parameterType: STRING
        data:
          description: The output of prepare_dataset, or of tune.
          parameterType: STRING
        deadline_hours:
          defaultValue: 72.0
          description: End the job after this long. The next run resumes it.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        env:
          defaultValue: ''
          description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
            with commas between, or as JSON.
          isOptional: true
          parameterType: STRING
        evaluation:
          description: The output of evaluate.
          parameterType: STRING
        extra_metrics:
          defaultValue: ''
          description: 'Metrics to report for the run and its trials, beside those
            that fit the references: loss, exact_match, contains, number, accuracy,
            json_valid, json_fields, tool_call, tool_name, chrf, rouge_l, macro_f1,
            preference_accuracy, teacher_kl, or module:function (min:module:function
            if lower is better).'
          isOptional: true
          parameterType: STRING
        extra_resources:
          defaultValue: ''
          description: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value
            with commas between, or as JSON.
          isOptional: true
          parameterType: STRING
        fs_group:
          defaultValue: auto
          description: 'The group that owns the volume. auto: as in the step.'
          isOptional: true
          parameterType: STRING
        gate_metric:
          defaultValue: auto
          description: 'What that comparison is by: a metric as in extra_metrics,
            or reward. auto: loss, or the objective''s own, which is preference_accuracy,
            teacher_kl or reward.'
          isOptional: true
          parameterType: STRING
        gpu_resource:
          defaultValue: nvidia.com/gpu
          description: The resource name of a GPU.
          isOptional: true
          parameterType: STRING
        gpus_per_node:
          defaultValue: auto
          description: 'GPUs for each pod. auto: none on a cluster; elsewhere, those
            that are found.'
          isOptional: true
          parameterType: STRING
        grader:
          defaultValue: ''
          description: 'Scores each answer, and is reported as reward, which grpo
            maximises: a built-in metric of one answer, or module:function, called
            with prompt, answer, reference and row.'
          isOptional: true
          parameterType: STRING
        grader_seconds:
          defaultValue: 60.0
          description: Under grpo, the time after which a call of the grader counts
            as failed.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        guard_dataset:
          defaultValue: ''
          description: Rows of other skills, which the model must not forget.
          isOptional: true
          parameterType: STRING
        image:
          defaultValue: ''
          description: 'The job''s image. Empty: that of the step itself.'
          isOptional: true
          parameterType: STRING
        image_pull_secrets:
          defaultValue: ''
          description: 'Secrets to pull the image with. Empty: those of the step.'
          isOptional: true
          parameterType: STRING
        job_kind:
          defaultValue: auto
          description: 'What runs the processes. job is an Indexed Job, which needs
            no operator; local is the step''s own pod or machine. auto: the first
            that the cluster can run. One of: auto, trainjob, pytorchjob, mpijob,
            job, local.'
          isOptional: true
          parameterType: STRING
        labels:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        launcher:
          defaultValue: torchrun
          description: 'What starts the processes. The training is the same. One of:
            torchrun, accelerate, mpirun, deepspeed.'
          isOptional: true
          parameterType: STRING
        max_forgetting:
          defaultValue: 0.05
          description: Relative rise in loss on guard_dataset, over the base's, that
            is tolerated.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        max_restarts:
          defaultValue: 3.0
          description: Restarts after a lost pod or a stall. Never after bad input.
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: ''
          description: Memory of each pod, such as 64Gi.
          isOptional: true
          parameterType: STRING
        model:
          description: The output of download_model.
          parameterType: STRING
        name:
          description: The name whose published versions the model is compared with.
          parameterType: STRING
        node_selector:
          defaultValue: ''
          description: Labels that a node must have. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        num_nodes:
          defaultValue: 1.0
          description: Pods that train together.
          isOptional: true
          parameterType: NUMBER_INTEGER
        orphan_minutes:
          defaultValue: 10.0
          description: A job that no step has followed for so long saves and stops
            by itself.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        output:
          defaultValue: ''
          description: The folder that deliver will fill. A model that is there must
            be beaten too.
          isOptional: true
          parameterType: STRING
        pod_patch:
          defaultValue: ''
          description: JSON or YAML merged into the pod template, for anything else.
            List items merge by name; the container is named node.
          isOptional: true
          parameterType: STRING
        priority_class:
          defaultValue: ''
          description: The pods' PriorityClass.
          isOptional: true
          parameterType: STRING
        procs_per_node:
          defaultValue: auto
          description: 'Processes in each pod. auto: one a GPU, or one.'
          isOptional: true
          parameterType: STRING
        pvc_name:
          defaultValue: kfp-finetune
          description: The PersistentVolumeClaim that holds the store.
          isOptional: true
          parameterType: STRING
        queue:
          defaultValue: ''
          description: A Kueue LocalQueue, which admits all the pods together.
          isOptional: true
          parameterType: STRING
        require:
          defaultValue: ''
          description: Floors that the model must meet on the held-out rows, such
            as macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks,
            such as arc_easy/acc>=0.5.
          isOptional: true
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: 'What labels this run''s jobs. Empty: the id of the KFP run.'
          isOptional: true
          parameterType: STRING
        run_settings:
          defaultValue: ''
          description: The output of check_settings. It sets each input that is left
            at its default.
          isOptional: true
          parameterType: STRING
        s3_endpoint:
          defaultValue: ''
          description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
            or else AWS.'
          isOptional: true
          parameterType: STRING
        s3_region:
          defaultValue: ''
          description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
          isOptional: true
          parameterType: STRING
        service_account:
          defaultValue: ''
          description: 'The pods'' ServiceAccount. It needs no rights in Kubernetes.
            Empty: the step''s, without its token, if only its role reaches the store''s
            bucket.'
          isOptional: true
          parameterType: STRING
        shm_size:
          defaultValue: 8Gi
          description: Size of /dev/shm, through which a node's GPUs talk.
          isOptional: true
          parameterType: STRING
        stall_minutes:
          defaultValue: 30.0
          description: Restart a job, or fail a step, whose work makes no progress
            for so long.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        start_minutes:
          defaultValue: 60.0
          description: Give up on pods that have not started by then, apart from time
            in a queue.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        stop_seconds:
          defaultValue: 120.0
          description: Time that a job gets to save before it is killed.
          isOptional: true
          parameterType: NUMBER_INTEGER
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        training:
          description: The output of train or tune.
          parameterType: STRING
        training_runtime:
          defaultValue: kfp-finetune
          description: The TrainingRuntime of a TrainJob.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        gate:
          description: The folder with gate.json, from which report gives the verdict.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-gate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - gate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import gate

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: gate
root:
  dag:
    outputs:
      parameters:
        gate:
          valueFromParameter:
            outputParameterKey: gate
            producerSubtask: gate
    tasks:
      gate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-gate
        inputs:
          parameters:
            annotations:
              componentInputParameter: annotations
            benchmarks:
              componentInputParameter: benchmarks
            compare_published:
              componentInputParameter: compare_published
            confidence:
              componentInputParameter: confidence
            cpu:
              componentInputParameter: cpu
            data:
              componentInputParameter: data
            deadline_hours:
              componentInputParameter: deadline_hours
            env:
              componentInputParameter: env
            evaluation:
              componentInputParameter: evaluation
            extra_metrics:
              componentInputParameter: extra_metrics
            extra_resources:
              componentInputParameter: extra_resources
            fs_group:
              componentInputParameter: fs_group
            gate_metric:
              componentInputParameter: gate_metric
            gpu_resource:
              componentInputParameter: gpu_resource
            gpus_per_node:
              componentInputParameter: gpus_per_node
            grader:
              componentInputParameter: grader
            grader_seconds:
              componentInputParameter: grader_seconds
            guard_dataset:
              componentInputParameter: guard_dataset
            image:
              componentInputParameter: image
            image_pull_secrets:
              componentInputParameter: image_pull_secrets
            job_kind:
              componentInputParameter: job_kind
            labels:
              componentInputParameter: labels
            launcher:
              componentInputParameter: launcher
            max_forgetting:
              componentInputParameter: max_forgetting
            max_restarts:
              componentInputParameter: max_restarts
            memory:
              componentInputParameter: memory
            model:
              componentInputParameter: model
            name:
              componentInputParameter: name
            node_selector:
              componentInputParameter: node_selector
            num_nodes:
              componentInputParameter: num_nodes
            orphan_minutes:
              componentInputParameter: orphan_minutes
            output:
              componentInputParameter: output
            pod_patch:
              componentInputParameter: pod_patch
            priority_class:
              componentInputParameter: priority_class
            procs_per_node:
              componentInputParameter: procs_per_node
            pvc_name:
              componentInputParameter: pvc_name
            queue:
              componentInputParameter: queue
            require:
              componentInputParameter: require
            run_id:
              componentInputParameter: run_id
            run_settings:
              componentInputParameter: run_settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            service_account:
              componentInputParameter: service_account
            shm_size:
              componentInputParameter: shm_size
            stall_minutes:
              componentInputParameter: stall_minutes
            start_minutes:
              componentInputParameter: start_minutes
            stop_seconds:
              componentInputParameter: stop_seconds
            tolerations:
              componentInputParameter: tolerations
            training:
              componentInputParameter: training
            training_runtime:
              componentInputParameter: training_runtime
        taskInfo:
          name: gate
  inputDefinitions:
    parameters:
      annotations:
        defaultValue: ''
        description: For the job and its pods. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      benchmarks:
        defaultValue: ''
        description: 'lm-eval tasks to run on both models: names, or task YAML files
          or folders. Each figure is reported as TASK/METRIC. It needs the extra benchmarks.'
        isOptional: true
        parameterType: STRING
      compare_published:
        defaultValue: true
        description: 'Replace a model only by one that is shown to be better: true
          or false.'
        isOptional: true
        parameterType: BOOLEAN
      confidence:
        defaultValue: 0.95
        description: 'How sure it must be that a model is better or worse: 0.5 to
          0.999. 0: compare the bare figures.'
        isOptional: true
        parameterType: NUMBER_DOUBLE
      cpu:
        defaultValue: ''
        description: CPUs that each pod requests, such as 8 or 500m.
        isOptional: true
        parameterType: STRING
      data:
        description: The output of prepare_dataset, or of tune.
        parameterType: STRING
      deadline_hours:
        defaultValue: 72.0
        description: End the job after this long. The next run resumes it.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      env:
        defaultValue: ''
        description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
          with commas between, or as JSON.
        isOptional: true
        parameterType: STRING
      evaluation:
        description: The output of evaluate.
        parameterType: STRING
      extra_metrics:
        defaultValue: ''
        description: 'Metrics to report for the run and its trials, beside those that
          fit the references: loss, exact_match, contains, number, accuracy, json_valid,
          json_fields, tool_call, tool_name, chrf, rouge_l, macro_f1, preference_accuracy,
          teacher_kl, or module:function (min:module:function if lower is better).'
        isOptional: true
        parameterType: STRING
      extra_resources:
        defaultValue: ''
        description: More for each pod, such as vpc.amazonaws.com/efa=4. As name=value
          with commas between, or as JSON.
        isOptional: true
        parameterType: STRING
      fs_group:
        defaultValue: auto
        description: 'The group that owns the volume. auto: as in the step.'
        isOptional: true
        parameterType: STRING
      gate_metric:
        defaultValue: auto
        description: 'What that comparison is by: a metric as in extra_metrics, or
          reward. auto: loss, or the objective''s own, which is preference_accuracy,
          teacher_kl or reward.'
        isOptional: true
        parameterType: STRING
      gpu_resource:
        defaultValue: nvidia.com/gpu
        description: The resource name of a GPU.
        isOptional: true
        parameterType: STRING
      gpus_per_node:
        defaultValue: auto
        description: 'GPUs for each pod. auto: none on a cluster; elsewhere, those
          that are found.'
        isOptional: true
        parameterType: STRING
      grader:
        defaultValue: ''
        description: 'Scores each answer, and is reported as reward, which grpo maximises:
          a built-in metric of one answer, or module:function, called with prompt,
          answer, reference and row.'
        isOptional: true
        parameterType: STRING
      grader_seconds:
        defaultValue: 60.0
        description: Under grpo, the time after which a call of the grader counts
          as failed.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      guard_dataset:
        defaultValue: ''
        description: Rows of other skills, which the model must not forget.
        isOptional: true
        parameterType: STRING
      image:
        defaultValue: ''
        description: 'The job''s image. Empty: that of the step itself.'
        isOptional: true
        parameterType: STRING
      image_pull_secrets:
        defaultValue: ''
        description: 'Secrets to pull the image with. Empty: those of the step.'
        isOptional: true
        parameterType: STRING
      job_kind:
        defaultValue: auto
        description: 'What runs the processes. job is an Indexed Job, which needs
          no operator; local is the step''s own pod or machine. auto: the first that
          the cluster can run. One of: auto, trainjob, pytorchjob, mpijob, job, local.'
        isOptional: true
        parameterType: STRING
      labels:
        defaultValue: ''
        description: For the job and its pods. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      launcher:
        defaultValue: torchrun
        description: 'What starts the processes. The training is the same. One of:
          torchrun, accelerate, mpirun, deepspeed.'
        isOptional: true
        parameterType: STRING
      max_forgetting:
        defaultValue: 0.05
        description: Relative rise in loss on guard_dataset, over the base's, that
          is tolerated.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      max_restarts:
        defaultValue: 3.0
        description: Restarts after a lost pod or a stall. Never after bad input.
        isOptional: true
        parameterType: NUMBER_INTEGER
      memory:
        defaultValue: ''
        description: Memory of each pod, such as 64Gi.
        isOptional: true
        parameterType: STRING
      model:
        description: The output of download_model.
        parameterType: STRING
      name:
        description: The name whose published versions the model is compared with.
        parameterType: STRING
      node_selector:
        defaultValue: ''
        description: Labels that a node must have. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      num_nodes:
        defaultValue: 1.0
        description: Pods that train together.
        isOptional: true
        parameterType: NUMBER_INTEGER
      orphan_minutes:
        defaultValue: 10.0
        description: A job that no step has followed for so long saves and stops by
          itself.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      output:
        defaultValue: ''
        description: The folder that deliver will fill. A model that is there must
          be beaten too.
        isOptional: true
        parameterType: STRING
      pod_patch:
        defaultValue: ''
        description: JSON or YAML merged into the pod template, for anything else.
          List items merge by name; the container is named node.
        isOptional: true
        parameterType: STRING
      priority_class:
        defaultValue: ''
        description: The pods' PriorityClass.
        isOptional: true
        parameterType: STRING
      procs_per_node:
        defaultValue: auto
        description: 'Processes in each pod. auto: one a GPU, or one.'
        isOptional: true
        parameterType: STRING
      pvc_name:
        defaultValue: kfp-finetune
        description: The PersistentVolumeClaim that holds the store.
        isOptional: true
        parameterType: STRING
      queue:
        defaultValue: ''
        description: A Kueue LocalQueue, which admits all the pods together.
        isOptional: true
        parameterType: STRING
      require:
        defaultValue: ''
        description: Floors that the model must meet on the held-out rows, such as
          macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks, such
          as arc_easy/acc>=0.5.
        isOptional: true
        parameterType: STRING
      run_id:
        defaultValue: ''
        description: 'What labels this run''s jobs. Empty: the id of the KFP run.'
        isOptional: true
        parameterType: STRING
      run_settings:
        defaultValue: ''
        description: The output of check_settings. It sets each input that is left
          at its default.
        isOptional: true
        parameterType: STRING
      s3_endpoint:
        defaultValue: ''
        description: 'URL of an S3-compatible server such as MinIO. Empty: AWS_ENDPOINT_URL,
          or else AWS.'
        isOptional: true
        parameterType: STRING
      s3_region:
        defaultValue: ''
        description: 'Region of the bucket. Empty: AWS_REGION or AWS_DEFAULT_REGION.'
        isOptional: true
        parameterType: STRING
      service_account:
        defaultValue: ''
        description: 'The pods'' ServiceAccount. It needs no rights in Kubernetes.
          Empty: the step''s, without its token, if only its role reaches the store''s
          bucket.'
        isOptional: true
        parameterType: STRING
      shm_size:
        defaultValue: 8Gi
        description: Size of /dev/shm, through which a node's GPUs talk.
        isOptional: true
        parameterType: STRING
      stall_minutes:
        defaultValue: 30.0
        description: Restart a job, or fail a step, whose work makes no progress for
          so long.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      start_minutes:
        defaultValue: 60.0
        description: Give up on pods that have not started by then, apart from time
          in a queue.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      stop_seconds:
        defaultValue: 120.0
        description: Time that a job gets to save before it is killed.
        isOptional: true
        parameterType: NUMBER_INTEGER
      tolerations:
        defaultValue: ''
        description: Kubernetes tolerations, as a JSON or YAML list.
        isOptional: true
        parameterType: STRING
      training:
        description: The output of train or tune.
        parameterType: STRING
      training_runtime:
        defaultValue: kfp-finetune
        description: The TrainingRuntime of a TrainJob.
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      gate:
        description: The folder with gate.json, from which report gives the verdict.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
