# PIPELINE DEFINITION
# Name: evaluate-model
# Description: Score an existing model on every row of a dataset, alone or against another model.
# Inputs:
#    activation_checkpointing: str [Default: 'auto']
#    against: str [Default: '']
#    annotations: str [Default: '']
#    backend: str [Default: 'auto']
#    benchmarks: str [Default: '']
#    chat_template: str [Default: 'model']
#    compile: bool [Default: True]
#    confidence: float [Default: 0.95]
#    cpu: str [Default: '']
#    cpu_offload: str [Default: 'auto']
#    dataset: str [Default: '']
#    dataset_artifact: system.Dataset
#    dataset_subset: str [Default: '']
#    deadline_hours: float [Default: 72.0]
#    device_memory: str [Default: 'auto']
#    dtype: str [Default: 'auto']
#    encoding: str [Default: '']
#    env: str [Default: '']
#    eval_split: str [Default: '']
#    extra_columns: str [Default: '']
#    extra_metrics: str [Default: '']
#    extra_resources: str [Default: '']
#    fs_group: str [Default: 'auto']
#    gate_metric: str [Default: 'auto']
#    generate_samples: int [Default: -1.0]
#    generate_tokens: int [Default: 100000.0]
#    good_label: str [Default: '']
#    gpu_resource: str [Default: 'nvidia.com/gpu']
#    gpus_per_node: str [Default: 'auto']
#    grader: str [Default: '']
#    grader_seconds: float [Default: 60.0]
#    header: str [Default: 'auto']
#    image: str [Default: '']
#    image_pull_secrets: str [Default: '']
#    job_kind: str [Default: 'auto']
#    labels: str [Default: '']
#    launcher: str [Default: 'torchrun']
#    max_length: str [Default: 'auto']
#    max_new_tokens: str [Default: 'auto']
#    max_restarts: int [Default: 3.0]
#    memory: str [Default: '']
#    micro_batch_tokens: str [Default: 'auto']
#    model: str [Default: '']
#    model_artifact: system.Model
#    node_selector: str [Default: '']
#    num_nodes: int [Default: 1.0]
#    on_bad_row: str [Default: 'fail']
#    orphan_minutes: float [Default: 10.0]
#    parallelism: str [Default: 'auto']
#    pod_patch: str [Default: '']
#    priority_class: str [Default: '']
#    procs_per_node: str [Default: 'auto']
#    prompt_column: str [Default: '']
#    prompt_template: str [Default: '']
#    pvc_name: str [Default: 'kfp-finetune']
#    queue: str [Default: '']
#    report_to: str [Default: '']
#    require: str [Default: '']
#    response_column: str [Default: '']
#    response_template: str [Default: '']
#    row_system_prompt: str [Default: 'keep']
#    run_id: str [Default: '']
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    service_account: str [Default: '']
#    share_rows: bool [Default: False]
#    sheet: str [Default: '']
#    shm_size: str [Default: '8Gi']
#    special_tokens: str [Default: 'text']
#    stall_minutes: float [Default: 30.0]
#    start_minutes: float [Default: 60.0]
#    stop_seconds: int [Default: 120.0]
#    system_prompt: str [Default: '']
#    teacher: str [Default: '']
#    teacher_top_k: int [Default: 64.0]
#    template_args: str [Default: '']
#    text_column: str [Default: '']
#    text_unit: str [Default: 'auto']
#    tolerations: str [Default: '']
#    train_on_input: bool [Default: False]
#    training_objective: str [Default: 'auto']
#    training_runtime: str [Default: 'kfp-finetune']
#    trust_remote_code: bool [Default: False]
# Outputs:
#    html: system.HTML
#    metrics: system.Metrics
#    report: str
#    status: str
components:
  comp-evaluate-model:
    executorLabel: exec-evaluate-model
    inputDefinitions:
      artifacts:
        dataset_artifact:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: 'In place of dataset: an artifact of your own step.'
          isOptional: true
        model_artifact:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: 'In place of model: an artifact of your own step.'
          isOptional: true
      parameters:
        activation_checkpointing:
          defaultValue: auto
          description: 'Run each layer twice in place of keeping its activations:
            true or false. auto: if they would not fit.'
          isOptional: true
          parameterType: STRING
        against:
          defaultValue: ''
          description: A second model, to compare with on the same rows.
          isOptional: true
          parameterType: STRING
        annotations:
          defaultValue: ''
          description: For the job and its pods. As name=value with commas between,
            or as JSON.
          isOptional: true
          parameterType: STRING
        backend:
          defaultValue: auto
          description: 'What builds the network. auto: torchtune if it can do so exactly.
            nemo, torchtune_recipe and script train in place of our loop; all else
            then runs as under auto. One of: auto, torchtune, transformers, nemo,
            torchtune_recipe, script.'
          isOptional: true
          parameterType: STRING
        benchmarks:
          defaultValue: ''
          description: 'lm-eval tasks to run on both models: names, or task YAML files
            or folders. Each figure is reported as TASK/METRIC. It needs the extra
            benchmarks.'
          isOptional: true
          parameterType: STRING
        chat_template:
          defaultValue: model
          description: 'The model''s own template, or ours, which can write tools
            and system messages. One of: model, default.'
          isOptional: true
          parameterType: STRING
        compile:
          defaultValue: true
          description: 'On a GPU, use FlexAttention and torch.compile if they pass
            a check at the start: true or false.'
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
        cpu_offload:
          defaultValue: auto
          description: 'Keep the weights and the optimiser in main memory, under fsdp:
            true or false. auto: if their shards would not fit the GPUs.'
          isOptional: true
          parameterType: STRING
        dataset:
          defaultValue: ''
          description: The rows to score it on, at any dataset location.
          isOptional: true
          parameterType: STRING
        dataset_subset:
          defaultValue: ''
          description: The subset (configuration) of an hf:// dataset that has several.
          isOptional: true
          parameterType: STRING
        deadline_hours:
          defaultValue: 72.0
          description: End the job after this long. The next run resumes it.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        device_memory:
          defaultValue: auto
          description: 'GB of memory for each process: its GPU''s, or its share of
            the machine''s. auto: as found, which on a cluster is only once the job
            has its GPUs.'
          isOptional: true
          parameterType: STRING
        dtype:
          defaultValue: auto
          description: 'Precision of the computation and the export. auto: bf16 on
            a GPU that has it, fp16 on an older GPU, and fp32 on a CPU. One of: auto,
            bf16, fp16, fp32.'
          isOptional: true
          parameterType: STRING
        encoding:
          defaultValue: ''
          description: 'The encoding of text files, such as cp1250. Empty: detect
            it.'
          isOptional: true
          parameterType: STRING
        env:
          defaultValue: ''
          description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
            with commas between, or as JSON.
          isOptional: true
          parameterType: STRING
        eval_split:
          defaultValue: ''
          description: The split to evaluate on, of an hf:// eval_dataset or else
            of the dataset.
          isOptional: true
          parameterType: STRING
        extra_columns:
          defaultValue: ''
          description: Columns in other roles, as system=persona,reasoning=notes.
            The roles are system, context, history, tools, reasoning, feedback, rejected
            and media. feedback= means none.
          isOptional: true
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
        generate_samples:
          defaultValue: -1.0
          description: 'Held-out rows of which both models answer every assistant
            turn. 0: none. auto or -1: all, as far as generate_tokens allows.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        generate_tokens:
          defaultValue: 100000.0
          description: The budget of generate_samples=auto, in tokens of the references.
            A turn counts as at least 32.
          isOptional: true
          parameterType: NUMBER_INTEGER
        good_label:
          defaultValue: ''
          description: 'The value of the feedback column that marks a good answer.
            Any other marks a bad one. Empty: recognise the usual words, such as true
            and false.'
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
        header:
          defaultValue: auto
          description: 'Whether a table has a header: true or false. Without one,
            its columns are 1, 2 and so on.'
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
        max_length:
          defaultValue: auto
          description: 'Most tokens in a row. auto: the longest row, up to the model''s
            context.'
          isOptional: true
          parameterType: STRING
        max_new_tokens:
          defaultValue: auto
          description: 'Most tokens in a generated answer. auto: a quarter more than
            the longest reference, and at least 32, or 256 for grpo.'
          isOptional: true
          parameterType: STRING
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
        micro_batch_tokens:
          defaultValue: auto
          description: 'Most tokens computed at once. Lower it to save memory; results
            stay the same. auto: as many as fit.'
          isOptional: true
          parameterType: STRING
        model:
          defaultValue: ''
          description: A model, an adapter, an output folder, or published:NAME[@vN].
          isOptional: true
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
        on_bad_row:
          defaultValue: fail
          description: 'Stop at an unusable row, or drop and count it. One of: fail,
            skip.'
          isOptional: true
          parameterType: STRING
        orphan_minutes:
          defaultValue: 10.0
          description: A job that no step has followed for so long saves and stops
            by itself.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        parallelism:
          defaultValue: auto
          description: 'ddp gives every process the whole model, hsdp every node,
            and fsdp shards it over all processes. auto: the first of these that fits.
            One of: auto, ddp, hsdp, fsdp.'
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
        prompt_column:
          defaultValue: ''
          description: 'The column with the user''s message. Empty: recognise the
            usual names.'
          isOptional: true
          parameterType: STRING
        prompt_template:
          defaultValue: ''
          description: 'In place of prompt_column, text with columns in braces: {title}:
            {body}. alpaca: the instruction and the input under Alpaca''s preamble.'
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
        report_to:
          defaultValue: ''
          description: A folder, pvc://claim/path or s3://bucket/prefix to copy the
            report into.
          isOptional: true
          parameterType: STRING
        require:
          defaultValue: ''
          description: Floors that the model must meet on the held-out rows, such
            as macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks,
            such as arc_easy/acc>=0.5.
          isOptional: true
          parameterType: STRING
        response_column:
          defaultValue: ''
          description: The column with the answer to learn, or the chosen one. Goes
            with prompt_column.
          isOptional: true
          parameterType: STRING
        response_template:
          defaultValue: ''
          description: In place of response_column, text with columns in braces.
          isOptional: true
          parameterType: STRING
        row_system_prompt:
          defaultValue: keep
          description: 'Keep a row''s own system messages, or drop them, so that system_prompt
            replaces them. One of: keep, drop.'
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
        share_rows:
          defaultValue: false
          description: 'Quote rows, answers and the system prompt in the report that
            KFP''s UI shows to all who can see the run: true or false. The report
            in the output always has them.'
          isOptional: true
          parameterType: BOOLEAN
        sheet:
          defaultValue: ''
          description: The sheet of an xlsx file that has several.
          isOptional: true
          parameterType: STRING
        shm_size:
          defaultValue: 8Gi
          description: Size of /dev/shm, through which a node's GPUs talk.
          isOptional: true
          parameterType: STRING
        special_tokens:
          defaultValue: text
          description: 'Whether a special token that a row spells out, such as <|im_end|>,
            stays text or becomes that token. One of: text, control.'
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
        system_prompt:
          defaultValue: ''
          description: A system message for every conversation, put before a row's
            own.
          isOptional: true
          parameterType: STRING
        teacher:
          defaultValue: ''
          description: The model that distill learns from, at any model location.
            It needs the same tokenizer as model.
          isOptional: true
          parameterType: STRING
        teacher_top_k:
          defaultValue: 64.0
          description: How many of the teacher's likeliest tokens are stored for each
            learned token. All others count as one.
          isOptional: true
          parameterType: NUMBER_INTEGER
        template_args:
          defaultValue: ''
          description: Variables for the chat template, as JSON, YAML or enable_thinking=false.
            A server must pass the same ones.
          isOptional: true
          parameterType: STRING
        text_column:
          defaultValue: ''
          description: A column to learn whole as plain text, where there are others.
          isOptional: true
          parameterType: STRING
        text_unit:
          defaultValue: auto
          description: 'What makes a row of a plain text file. auto: paragraphs if
            it has any, and they are not very long. One of: auto, paragraph, line,
            file.'
          isOptional: true
          parameterType: STRING
        tolerations:
          defaultValue: ''
          description: Kubernetes tolerations, as a JSON or YAML list.
          isOptional: true
          parameterType: STRING
        train_on_input:
          defaultValue: false
          description: Learn every token of a conversation, and not only its answers.
          isOptional: true
          parameterType: BOOLEAN
        training_objective:
          defaultValue: auto
          description: 'What to learn from: answers (sft), pairs of a chosen and a
            rejected answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher
            (distill) or a grader (grpo). auto: dpo for rows that have only a pair,
            and otherwise sft. One of: auto, sft, dpo, ipo, orpo, simpo, kto, distill,
            grpo.'
          isOptional: true
          parameterType: STRING
        training_runtime:
          defaultValue: kfp-finetune
          description: The TrainingRuntime of a TrainJob.
          isOptional: true
          parameterType: STRING
        trust_remote_code:
          defaultValue: false
          description: 'Run the Python code that comes with the model: true or false.'
          isOptional: true
          parameterType: BOOLEAN
    outputDefinitions:
      artifacts:
        html:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
          description: The page, for the Visualizations tab. It quotes no row unless
            share_rows is true.
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
          description: The scores of each model.
      parameters:
        report:
          description: The folder with result.json, report.html and predictions.jsonl.
          parameterType: STRING
        status:
          description: rejected if the model misses a floor in require, and otherwise
            succeeded.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-evaluate-model:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate_model
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import evaluate_model

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: evaluate-model
root:
  dag:
    outputs:
      artifacts:
        html:
          artifactSelectors:
          - outputArtifactKey: html
            producerSubtask: evaluate-model
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: evaluate-model
      parameters:
        report:
          valueFromParameter:
            outputParameterKey: report
            producerSubtask: evaluate-model
        status:
          valueFromParameter:
            outputParameterKey: status
            producerSubtask: evaluate-model
    tasks:
      evaluate-model:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-evaluate-model
        inputs:
          artifacts:
            dataset_artifact:
              componentInputArtifact: dataset_artifact
            model_artifact:
              componentInputArtifact: model_artifact
          parameters:
            activation_checkpointing:
              componentInputParameter: activation_checkpointing
            against:
              componentInputParameter: against
            annotations:
              componentInputParameter: annotations
            backend:
              componentInputParameter: backend
            benchmarks:
              componentInputParameter: benchmarks
            chat_template:
              componentInputParameter: chat_template
            compile:
              componentInputParameter: compile
            confidence:
              componentInputParameter: confidence
            cpu:
              componentInputParameter: cpu
            cpu_offload:
              componentInputParameter: cpu_offload
            dataset:
              componentInputParameter: dataset
            dataset_subset:
              componentInputParameter: dataset_subset
            deadline_hours:
              componentInputParameter: deadline_hours
            device_memory:
              componentInputParameter: device_memory
            dtype:
              componentInputParameter: dtype
            encoding:
              componentInputParameter: encoding
            env:
              componentInputParameter: env
            eval_split:
              componentInputParameter: eval_split
            extra_columns:
              componentInputParameter: extra_columns
            extra_metrics:
              componentInputParameter: extra_metrics
            extra_resources:
              componentInputParameter: extra_resources
            fs_group:
              componentInputParameter: fs_group
            gate_metric:
              componentInputParameter: gate_metric
            generate_samples:
              componentInputParameter: generate_samples
            generate_tokens:
              componentInputParameter: generate_tokens
            good_label:
              componentInputParameter: good_label
            gpu_resource:
              componentInputParameter: gpu_resource
            gpus_per_node:
              componentInputParameter: gpus_per_node
            grader:
              componentInputParameter: grader
            grader_seconds:
              componentInputParameter: grader_seconds
            header:
              componentInputParameter: header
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
            max_length:
              componentInputParameter: max_length
            max_new_tokens:
              componentInputParameter: max_new_tokens
            max_restarts:
              componentInputParameter: max_restarts
            memory:
              componentInputParameter: memory
            micro_batch_tokens:
              componentInputParameter: micro_batch_tokens
            model:
              componentInputParameter: model
            node_selector:
              componentInputParameter: node_selector
            num_nodes:
              componentInputParameter: num_nodes
            on_bad_row:
              componentInputParameter: on_bad_row
            orphan_minutes:
              componentInputParameter: orphan_minutes
            parallelism:
              componentInputParameter: parallelism
            pod_patch:
              componentInputParameter: pod_patch
            priority_class:
              componentInputParameter: priority_class
            procs_per_node:
              componentInputParameter: procs_per_node
            prompt_column:
              componentInputParameter: prompt_column
            prompt_template:
              componentInputParameter: prompt_template
            pvc_name:
              componentInputParameter: pvc_name
            queue:
              componentInputParameter: queue
            report_to:
              componentInputParameter: report_to
            require:
              componentInputParameter: require
            response_column:
              componentInputParameter: response_column
            response_template:
              componentInputParameter: response_template
            row_system_prompt:
              componentInputParameter: row_system_prompt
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
            share_rows:
              componentInputParameter: share_rows
            sheet:
              componentInputParameter: sheet
            shm_size:
              componentInputParameter: shm_size
            special_tokens:
              componentInputParameter: special_tokens
            stall_minutes:
              componentInputParameter: stall_minutes
            start_minutes:
              componentInputParameter: start_minutes
            stop_seconds:
              componentInputParameter: stop_seconds
            system_prompt:
              componentInputParameter: system_prompt
            teacher:
              componentInputParameter: teacher
            teacher_top_k:
              componentInputParameter: teacher_top_k
            template_args:
              componentInputParameter: template_args
            text_column:
              componentInputParameter: text_column
            text_unit:
              componentInputParameter: text_unit
            tolerations:
              componentInputParameter: tolerations
            train_on_input:
              componentInputParameter: train_on_input
            training_objective:
              componentInputParameter: training_objective
            training_runtime:
              componentInputParameter: training_runtime
            trust_remote_code:
              componentInputParameter: trust_remote_code
        taskInfo:
          name: evaluate-model
  inputDefinitions:
    artifacts:
      dataset_artifact:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: 'In place of dataset: an artifact of your own step.'
        isOptional: true
      model_artifact:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
        description: 'In place of model: an artifact of your own step.'
        isOptional: true
    parameters:
      activation_checkpointing:
        defaultValue: auto
        description: 'Run each layer twice in place of keeping its activations: true
          or false. auto: if they would not fit.'
        isOptional: true
        parameterType: STRING
      against:
        defaultValue: ''
        description: A second model, to compare with on the same rows.
        isOptional: true
        parameterType: STRING
      annotations:
        defaultValue: ''
        description: For the job and its pods. As name=value with commas between,
          or as JSON.
        isOptional: true
        parameterType: STRING
      backend:
        defaultValue: auto
        description: 'What builds the network. auto: torchtune if it can do so exactly.
          nemo, torchtune_recipe and script train in place of our loop; all else then
          runs as under auto. One of: auto, torchtune, transformers, nemo, torchtune_recipe,
          script.'
        isOptional: true
        parameterType: STRING
      benchmarks:
        defaultValue: ''
        description: 'lm-eval tasks to run on both models: names, or task YAML files
          or folders. Each figure is reported as TASK/METRIC. It needs the extra benchmarks.'
        isOptional: true
        parameterType: STRING
      chat_template:
        defaultValue: model
        description: 'The model''s own template, or ours, which can write tools and
          system messages. One of: model, default.'
        isOptional: true
        parameterType: STRING
      compile:
        defaultValue: true
        description: 'On a GPU, use FlexAttention and torch.compile if they pass a
          check at the start: true or false.'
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
      cpu_offload:
        defaultValue: auto
        description: 'Keep the weights and the optimiser in main memory, under fsdp:
          true or false. auto: if their shards would not fit the GPUs.'
        isOptional: true
        parameterType: STRING
      dataset:
        defaultValue: ''
        description: The rows to score it on, at any dataset location.
        isOptional: true
        parameterType: STRING
      dataset_subset:
        defaultValue: ''
        description: The subset (configuration) of an hf:// dataset that has several.
        isOptional: true
        parameterType: STRING
      deadline_hours:
        defaultValue: 72.0
        description: End the job after this long. The next run resumes it.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      device_memory:
        defaultValue: auto
        description: 'GB of memory for each process: its GPU''s, or its share of the
          machine''s. auto: as found, which on a cluster is only once the job has
          its GPUs.'
        isOptional: true
        parameterType: STRING
      dtype:
        defaultValue: auto
        description: 'Precision of the computation and the export. auto: bf16 on a
          GPU that has it, fp16 on an older GPU, and fp32 on a CPU. One of: auto,
          bf16, fp16, fp32.'
        isOptional: true
        parameterType: STRING
      encoding:
        defaultValue: ''
        description: 'The encoding of text files, such as cp1250. Empty: detect it.'
        isOptional: true
        parameterType: STRING
      env:
        defaultValue: ''
        description: Environment variables, such as NCCL_DEBUG=INFO. As name=value
          with commas between, or as JSON.
        isOptional: true
        parameterType: STRING
      eval_split:
        defaultValue: ''
        description: The split to evaluate on, of an hf:// eval_dataset or else of
          the dataset.
        isOptional: true
        parameterType: STRING
      extra_columns:
        defaultValue: ''
        description: Columns in other roles, as system=persona,reasoning=notes. The
          roles are system, context, history, tools, reasoning, feedback, rejected
          and media. feedback= means none.
        isOptional: true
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
      generate_samples:
        defaultValue: -1.0
        description: 'Held-out rows of which both models answer every assistant turn.
          0: none. auto or -1: all, as far as generate_tokens allows.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      generate_tokens:
        defaultValue: 100000.0
        description: The budget of generate_samples=auto, in tokens of the references.
          A turn counts as at least 32.
        isOptional: true
        parameterType: NUMBER_INTEGER
      good_label:
        defaultValue: ''
        description: 'The value of the feedback column that marks a good answer. Any
          other marks a bad one. Empty: recognise the usual words, such as true and
          false.'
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
      header:
        defaultValue: auto
        description: 'Whether a table has a header: true or false. Without one, its
          columns are 1, 2 and so on.'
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
      max_length:
        defaultValue: auto
        description: 'Most tokens in a row. auto: the longest row, up to the model''s
          context.'
        isOptional: true
        parameterType: STRING
      max_new_tokens:
        defaultValue: auto
        description: 'Most tokens in a generated answer. auto: a quarter more than
          the longest reference, and at least 32, or 256 for grpo.'
        isOptional: true
        parameterType: STRING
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
      micro_batch_tokens:
        defaultValue: auto
        description: 'Most tokens computed at once. Lower it to save memory; results
          stay the same. auto: as many as fit.'
        isOptional: true
        parameterType: STRING
      model:
        defaultValue: ''
        description: A model, an adapter, an output folder, or published:NAME[@vN].
        isOptional: true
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
      on_bad_row:
        defaultValue: fail
        description: 'Stop at an unusable row, or drop and count it. One of: fail,
          skip.'
        isOptional: true
        parameterType: STRING
      orphan_minutes:
        defaultValue: 10.0
        description: A job that no step has followed for so long saves and stops by
          itself.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      parallelism:
        defaultValue: auto
        description: 'ddp gives every process the whole model, hsdp every node, and
          fsdp shards it over all processes. auto: the first of these that fits. One
          of: auto, ddp, hsdp, fsdp.'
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
      prompt_column:
        defaultValue: ''
        description: 'The column with the user''s message. Empty: recognise the usual
          names.'
        isOptional: true
        parameterType: STRING
      prompt_template:
        defaultValue: ''
        description: 'In place of prompt_column, text with columns in braces: {title}:
          {body}. alpaca: the instruction and the input under Alpaca''s preamble.'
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
      report_to:
        defaultValue: ''
        description: A folder, pvc://claim/path or s3://bucket/prefix to copy the
          report into.
        isOptional: true
        parameterType: STRING
      require:
        defaultValue: ''
        description: Floors that the model must meet on the held-out rows, such as
          macro_f1>=0.9,json_valid>=1,f1[fraud]>=0.8,loss<0.5, or on benchmarks, such
          as arc_easy/acc>=0.5.
        isOptional: true
        parameterType: STRING
      response_column:
        defaultValue: ''
        description: The column with the answer to learn, or the chosen one. Goes
          with prompt_column.
        isOptional: true
        parameterType: STRING
      response_template:
        defaultValue: ''
        description: In place of response_column, text with columns in braces.
        isOptional: true
        parameterType: STRING
      row_system_prompt:
        defaultValue: keep
        description: 'Keep a row''s own system messages, or drop them, so that system_prompt
          replaces them. One of: keep, drop.'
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
      share_rows:
        defaultValue: false
        description: 'Quote rows, answers and the system prompt in the report that
          KFP''s UI shows to all who can see the run: true or false. The report in
          the output always has them.'
        isOptional: true
        parameterType: BOOLEAN
      sheet:
        defaultValue: ''
        description: The sheet of an xlsx file that has several.
        isOptional: true
        parameterType: STRING
      shm_size:
        defaultValue: 8Gi
        description: Size of /dev/shm, through which a node's GPUs talk.
        isOptional: true
        parameterType: STRING
      special_tokens:
        defaultValue: text
        description: 'Whether a special token that a row spells out, such as <|im_end|>,
          stays text or becomes that token. One of: text, control.'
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
      system_prompt:
        defaultValue: ''
        description: A system message for every conversation, put before a row's own.
        isOptional: true
        parameterType: STRING
      teacher:
        defaultValue: ''
        description: The model that distill learns from, at any model location. It
          needs the same tokenizer as model.
        isOptional: true
        parameterType: STRING
      teacher_top_k:
        defaultValue: 64.0
        description: How many of the teacher's likeliest tokens are stored for each
          learned token. All others count as one.
        isOptional: true
        parameterType: NUMBER_INTEGER
      template_args:
        defaultValue: ''
        description: Variables for the chat template, as JSON, YAML or enable_thinking=false.
          A server must pass the same ones.
        isOptional: true
        parameterType: STRING
      text_column:
        defaultValue: ''
        description: A column to learn whole as plain text, where there are others.
        isOptional: true
        parameterType: STRING
      text_unit:
        defaultValue: auto
        description: 'What makes a row of a plain text file. auto: paragraphs if it
          has any, and they are not very long. One of: auto, paragraph, line, file.'
        isOptional: true
        parameterType: STRING
      tolerations:
        defaultValue: ''
        description: Kubernetes tolerations, as a JSON or YAML list.
        isOptional: true
        parameterType: STRING
      train_on_input:
        defaultValue: false
        description: Learn every token of a conversation, and not only its answers.
        isOptional: true
        parameterType: BOOLEAN
      training_objective:
        defaultValue: auto
        description: 'What to learn from: answers (sft), pairs of a chosen and a rejected
          answer (dpo, ipo, orpo, simpo), thumbs up and down (kto), a teacher (distill)
          or a grader (grpo). auto: dpo for rows that have only a pair, and otherwise
          sft. One of: auto, sft, dpo, ipo, orpo, simpo, kto, distill, grpo.'
        isOptional: true
        parameterType: STRING
      training_runtime:
        defaultValue: kfp-finetune
        description: The TrainingRuntime of a TrainJob.
        isOptional: true
        parameterType: STRING
      trust_remote_code:
        defaultValue: false
        description: 'Run the Python code that comes with the model: true or false.'
        isOptional: true
        parameterType: BOOLEAN
  outputDefinitions:
    artifacts:
      html:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
        description: The page, for the Visualizations tab. It quotes no row unless
          share_rows is true.
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
        description: The scores of each model.
    parameters:
      report:
        description: The folder with result.json, report.html and predictions.jsonl.
        parameterType: STRING
      status:
        description: rejected if the model misses a floor in require, and otherwise
          succeeded.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
