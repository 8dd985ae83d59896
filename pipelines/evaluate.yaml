# PIPELINE DEFINITION
# Name: evaluate
# Description: Score an existing model on a dataset, alone or against another model.
# Inputs:
#    against: str [Default: '']
#    dataset: str
#    gpus_per_node: str [Default: 'auto']
#    image: str [Default: '']
#    model: str
#    output: str [Default: '']
#    prompt_column: str [Default: '']
#    require: str [Default: '']
#    response_column: str [Default: '']
#    settings: dict [Default: {}]
components:
  comp-clean-up:
    executorLabel: exec-clean-up
    inputDefinitions:
      parameters:
        notify:
          defaultValue: ''
          description: Post those outcomes to the webhook in this Secret, which use_notify
            mounts.
          isOptional: true
          parameterType: STRING
        run_id:
          defaultValue: ''
          description: 'What labels this run''s jobs. Empty: the id of the KFP run.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        deleted:
          description: The names of the jobs, with spaces between.
          parameterType: STRING
  comp-compare:
    executorLabel: exec-compare
    inputDefinitions:
      parameters:
        against:
          parameterType: STRING
        dataset:
          parameterType: STRING
        defaults:
          parameterType: STRING
        gpus_per_node:
          defaultValue: auto
          isOptional: true
          parameterType: STRING
        image:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        model:
          parameterType: STRING
        output:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        prompt_column:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        require:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        response_column:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        run_id:
          parameterType: STRING
        settings:
          parameterType: STRUCT
    outputDefinitions:
      artifacts:
        report:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        scores:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
  comp-evaluate:
    dag:
      tasks:
        compare:
          cachingOptions: {}
          componentRef:
            name: comp-compare
          inputs:
            parameters:
              against:
                componentInputParameter: pipelinechannel--against
              dataset:
                componentInputParameter: pipelinechannel--dataset
              defaults:
                runtimeValue:
                  constant: '{}'
              gpus_per_node:
                componentInputParameter: pipelinechannel--gpus_per_node
              image:
                componentInputParameter: pipelinechannel--image
              model:
                componentInputParameter: pipelinechannel--model
              output:
                componentInputParameter: pipelinechannel--output
              prompt_column:
                componentInputParameter: pipelinechannel--prompt_column
              require:
                componentInputParameter: pipelinechannel--require
              response_column:
                componentInputParameter: pipelinechannel--response_column
              run_id:
                runtimeValue:
                  constant: '{{$.pipeline_job_uuid}}'
              settings:
                componentInputParameter: pipelinechannel--settings
          retryPolicy:
            backoffDuration: 10s
            backoffFactor: 2.0
            backoffMaxDuration: 2592000s
            maxRetryCount: 3
          taskInfo:
            name: Score
        require-floors:
          cachingOptions: {}
          componentRef:
            name: comp-require-floors
          dependentTasks:
          - compare
          inputs:
            parameters:
              failures:
                taskOutputParameter:
                  outputParameterKey: Output
                  producerTask: compare
          taskInfo:
            name: Floors
    inputDefinitions:
      parameters:
        pipelinechannel--against:
          parameterType: STRING
        pipelinechannel--dataset:
          parameterType: STRING
        pipelinechannel--gpus_per_node:
          parameterType: STRING
        pipelinechannel--image:
          parameterType: STRING
        pipelinechannel--model:
          parameterType: STRING
        pipelinechannel--output:
          parameterType: STRING
        pipelinechannel--prompt_column:
          parameterType: STRING
        pipelinechannel--require:
          parameterType: STRING
        pipelinechannel--response_column:
          parameterType: STRING
        pipelinechannel--settings:
          parameterType: STRUCT
  comp-require-floors:
    executorLabel: exec-require-floors
    inputDefinitions:
      parameters:
        failures:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-clean-up:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - clean_up
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import clean_up

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-compare:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - compare
        - --disable_artifact_previews
        command:
        - sh
        - -c
        - for key in hf/HF_TOKEN hf/HTTPS_PROXY s3/AWS_ACCESS_KEY_ID s3/AWS_SECRET_ACCESS_KEY
          s3/AWS_SESSION_TOKEN s3/AWS_ENDPOINT_URL s3/AWS_REGION mlflow/MLFLOW_TRACKING_TOKEN
          mlflow/MLFLOW_TRACKING_PASSWORD mlflow/MLFLOW_TRACKING_USERNAME publish/OCI_PASSWORD
          publish/MODEL_REGISTRY_TOKEN publish/OCI_USERNAME; do file=/etc/kfp-finetune/secrets/$key;
          [ -f $file ] && export "${key#*/}=$(cat $file)"; done; file=/etc/kfp-finetune/ca/ca-bundle.crt;
          [ -f $file ] && export SSL_CERT_FILE=$file REQUESTS_CA_BUNDLE=$file AWS_CA_BUNDLE=$file;
          exec "$@"
        - sh
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.stages import compare

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
    exec-require-floors:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - require_floors
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.stages import require_floors

          '
        image: kfp-finetune:0.1.0
        resources:
          cpuRequest: 0.25
          memoryRequest: 1.073741824
          resourceCpuRequest: 250m
          resourceMemoryRequest: 1Gi
pipelineInfo:
  description: Score an existing model on a dataset, alone or against another model.
  name: evaluate
root:
  dag:
    tasks:
      clean-up:
        cachingOptions: {}
        componentRef:
          name: comp-clean-up
        dependentTasks:
        - evaluate
        inputs:
          parameters:
            run_id:
              runtimeValue:
                constant: '{{$.pipeline_job_uuid}}'
        taskInfo:
          name: Clean up
        triggerPolicy:
          strategy: ALL_UPSTREAM_TASKS_COMPLETED
      evaluate:
        componentRef:
          name: comp-evaluate
        inputs:
          parameters:
            pipelinechannel--against:
              componentInputParameter: against
            pipelinechannel--dataset:
              componentInputParameter: dataset
            pipelinechannel--gpus_per_node:
              componentInputParameter: gpus_per_node
            pipelinechannel--image:
              componentInputParameter: image
            pipelinechannel--model:
              componentInputParameter: model
            pipelinechannel--output:
              componentInputParameter: output
            pipelinechannel--prompt_column:
              componentInputParameter: prompt_column
            pipelinechannel--require:
              componentInputParameter: require
            pipelinechannel--response_column:
              componentInputParameter: response_column
            pipelinechannel--settings:
              componentInputParameter: settings
        taskInfo:
          name: Evaluate
  inputDefinitions:
    parameters:
      against:
        defaultValue: ''
        description: A second model, to compare with on the same rows.
        isOptional: true
        parameterType: STRING
      dataset:
        description: 'The rows to learn from, as CSV, JSON, Parquet, xlsx or text:
          s3://bucket/key, hf://org/name[@revision], pvc://claim/path, a file, a folder
          or a glob.'
        parameterType: STRING
      gpus_per_node:
        defaultValue: auto
        description: 'GPUs for each pod. auto: none on a cluster; elsewhere, those
          that are found.'
        isOptional: true
        parameterType: STRING
      image:
        defaultValue: ''
        description: 'The job''s image. Empty: that of the step itself.'
        isOptional: true
        parameterType: STRING
      model:
        description: 'The model to fine-tune: hf://org/name[@revision], s3://bucket/prefix,
          pvc://claim/path, published:NAME[@vN] or a folder.'
        parameterType: STRING
      output:
        defaultValue: ''
        description: 'The folder, pvc://claim/path or s3://bucket/prefix that receives
          the model and the report. Empty: a folder in the store, called as the run''s
          name is.'
        isOptional: true
        parameterType: STRING
      prompt_column:
        defaultValue: ''
        description: 'The column with the user''s message. Empty: recognise the usual
          names.'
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
      settings:
        defaultValue: {}
        description: 'Any other setting, by its name: {"lora_rank": 32, "max_steps":
          300}.'
        isOptional: true
        parameterType: STRUCT
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-clean-up:
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
        exec-compare:
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
          secretAsVolume:
          - mountPath: /etc/kfp-finetune/secrets/hf
            optional: true
            secretName: kfp-finetune-hf
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-hf
          - mountPath: /etc/kfp-finetune/secrets/s3
            optional: true
            secretName: kfp-finetune-s3
            secretNameParameter:
              runtimeValue:
                constant: kfp-finetune-s3
        exec-require-floors:
          pvcMount:
          - constant: kfp-finetune
            mountPath: /mnt/kfp-finetune
            pvcNameParameter:
              runtimeValue:
                constant: kfp-finetune
