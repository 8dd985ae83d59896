# PIPELINE DEFINITION
# Name: prepare-dataset
# Description: Turn a dataset into Arrow token shards with a model's own chat template.
# Inputs:
#    chat_template: str [Default: 'model']
#    dataset: str [Default: '']
#    dataset_artifact: system.Dataset
#    encoding: str [Default: '']
#    eval_dataset: str [Default: '']
#    eval_dataset_artifact: system.Dataset
#    eval_fraction: float [Default: 0.05]
#    extra_columns: str [Default: '']
#    good_label: str [Default: '']
#    header: str [Default: 'auto']
#    max_length: str [Default: 'auto']
#    mix: str [Default: '']
#    model: str
#    on_bad_row: str [Default: 'fail']
#    prompt_column: str [Default: '']
#    prompt_template: str [Default: '']
#    pvc_name: str [Default: 'kfp-finetune']
#    response_column: str [Default: '']
#    response_template: str [Default: '']
#    row_system_prompt: str [Default: 'keep']
#    run_settings: str [Default: '']
#    s3_endpoint: str [Default: '']
#    s3_region: str [Default: '']
#    shard_count: int [Default: 1.0]
#    shard_index: int [Default: -1.0]
#    sheet: str [Default: '']
#    special_tokens: str [Default: 'text']
#    system_prompt: str [Default: '']
#    template_args: str [Default: '']
#    text_column: str [Default: '']
#    text_unit: str [Default: 'auto']
#    train_on_input: bool [Default: False]
#    training_objective: str [Default: 'auto']
# Outputs:
#    data: str
#    metrics: system.Metrics
components:
  comp-prepare-dataset:
    executorLabel: exec-prepare-dataset
    inputDefinitions:
      artifacts:
        dataset_artifact:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: 'In place of dataset: an artifact of your own step.'
          isOptional: true
        eval_dataset_artifact:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: 'In place of eval_dataset: an artifact of your own step.'
          isOptional: true
      parameters:
        chat_template:
          defaultValue: model
          description: 'The model''s own template, or ours, which can write tools
            and system messages. One of: model, default.'
          isOptional: true
          parameterType: STRING
        dataset:
          defaultValue: ''
          description: The output of download_dataset, or any dataset location.
          isOptional: true
          parameterType: STRING
        encoding:
          defaultValue: ''
          description: 'The encoding of text files, such as cp1250. Empty: detect
            it.'
          isOptional: true
          parameterType: STRING
        eval_dataset:
          defaultValue: ''
          description: 'Separate rows to evaluate on. Empty: hold out part of the
            dataset.'
          isOptional: true
          parameterType: STRING
        eval_fraction:
          defaultValue: 0.05
          description: Share of the rows held out when there is no separate evaluation
            set.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        extra_columns:
          defaultValue: ''
          description: Columns in other roles, as system=persona,reasoning=notes.
            The roles are system, context, history, tools, reasoning, feedback, rejected
            and media. feedback= means none.
          isOptional: true
          parameterType: STRING
        good_label:
          defaultValue: ''
          description: 'The value of the feedback column that marks a good answer.
            Any other marks a bad one. Empty: recognise the usual words, such as true
            and false.'
          isOptional: true
          parameterType: STRING
        header:
          defaultValue: auto
          description: 'Whether a table has a header: true or false. Without one,
            its columns are 1, 2 and so on.'
          isOptional: true
          parameterType: STRING
        max_length:
          defaultValue: auto
          description: 'Most tokens in a row. auto: the longest row, up to the model''s
            context.'
          isOptional: true
          parameterType: STRING
        mix:
          defaultValue: ''
          description: 'More datasets to train on, each with its own columns and a
            weight: dataset=chat.jsonl,weight=0.2, or a list of such mappings in JSON
            or YAML.'
          isOptional: true
          parameterType: STRING
        model:
          description: The output of download_model, or any model location.
          parameterType: STRING
        on_bad_row:
          defaultValue: fail
          description: 'Stop at an unusable row, or drop and count it. One of: fail,
            skip.'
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
        shard_count:
          defaultValue: 1.0
          description: Steps that tokenise the data side by side. Each uses all of
            its cores.
          isOptional: true
          parameterType: NUMBER_INTEGER
        shard_index:
          defaultValue: -1.0
          description: 'Tokenise only this share of shard_count, from 0. -1: all rows,
            joining the shares that exist.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        sheet:
          defaultValue: ''
          description: The sheet of an xlsx file that has several.
          isOptional: true
          parameterType: STRING
        special_tokens:
          defaultValue: text
          description: 'Whether a special token that a row spells out, such as <|im_end|>,
            stays text or becomes that token. One of: text, control.'
          isOptional: true
          parameterType: STRING
        system_prompt:
          defaultValue: ''
          description: A system message for every conversation, put before a row's
            own.
          isOptional: true
          parameterType: STRING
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
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
          description: Counts of rows.
      parameters:
        data:
          description: The folder of the training and held-out shards, with report.json.
            Empty for a share.
          parameterType: STRING
deploymentSpec:
  executors:
    exec-prepare-dataset:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - prepare_dataset
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - 'from kfp_finetune.components.signatures import prepare_dataset

          '
        image: kfp-finetune:0.1.0
pipelineInfo:
  name: prepare-dataset
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: prepare-dataset
      parameters:
        data:
          valueFromParameter:
            outputParameterKey: data
            producerSubtask: prepare-dataset
    tasks:
      prepare-dataset:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-prepare-dataset
        inputs:
          artifacts:
            dataset_artifact:
              componentInputArtifact: dataset_artifact
            eval_dataset_artifact:
              componentInputArtifact: eval_dataset_artifact
          parameters:
            chat_template:
              componentInputParameter: chat_template
            dataset:
              componentInputParameter: dataset
            encoding:
              componentInputParameter: encoding
            eval_dataset:
              componentInputParameter: eval_dataset
            eval_fraction:
              componentInputParameter: eval_fraction
            extra_columns:
              componentInputParameter: extra_columns
            good_label:
              componentInputParameter: good_label
            header:
              componentInputParameter: header
            max_length:
              componentInputParameter: max_length
            mix:
              componentInputParameter: mix
            model:
              componentInputParameter: model
            on_bad_row:
              componentInputParameter: on_bad_row
            prompt_column:
              componentInputParameter: prompt_column
            prompt_template:
              componentInputParameter: prompt_template
            pvc_name:
              componentInputParameter: pvc_name
            response_column:
              componentInputParameter: response_column
            response_template:
              componentInputParameter: response_template
            row_system_prompt:
              componentInputParameter: row_system_prompt
            run_settings:
              componentInputParameter: run_settings
            s3_endpoint:
              componentInputParameter: s3_endpoint
            s3_region:
              componentInputParameter: s3_region
            shard_count:
              componentInputParameter: shard_count
            shard_index:
              componentInputParameter: shard_index
            sheet:
              componentInputParameter: sheet
            special_tokens:
              componentInputParameter: special_tokens
            system_prompt:
              componentInputParameter: system_prompt
            template_args:
              componentInputParameter: template_args
            text_column:
              componentInputParameter: text_column
            text_unit:
              componentInputParameter: text_unit
            train_on_input:
              componentInputParameter: train_on_input
            training_objective:
              componentInputParameter: training_objective
        taskInfo:
          name: prepare-dataset
  inputDefinitions:
    artifacts:
      dataset_artifact:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: 'In place of dataset: an artifact of your own step.'
        isOptional: true
      eval_dataset_artifact:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: 'In place of eval_dataset: an artifact of your own step.'
        isOptional: true
    parameters:
      chat_template:
        defaultValue: model
        description: 'The model''s own template, or ours, which can write tools and
          system messages. One of: model, default.'
        isOptional: true
        parameterType: STRING
      dataset:
        defaultValue: ''
        description: The output of download_dataset, or any dataset location.
        isOptional: true
        parameterType: STRING
      encoding:
        defaultValue: ''
        description: 'The encoding of text files, such as cp1250. Empty: detect it.'
        isOptional: true
        parameterType: STRING
      eval_dataset:
        defaultValue: ''
        description: 'Separate rows to evaluate on. Empty: hold out part of the dataset.'
        isOptional: true
        parameterType: STRING
      eval_fraction:
        defaultValue: 0.05
        description: Share of the rows held out when there is no separate evaluation
          set.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      extra_columns:
        defaultValue: ''
        description: Columns in other roles, as system=persona,reasoning=notes. The
          roles are system, context, history, tools, reasoning, feedback, rejected
          and media. feedback= means none.
        isOptional: true
        parameterType: STRING
      good_label:
        defaultValue: ''
        description: 'The value of the feedback column that marks a good answer. Any
          other marks a bad one. Empty: recognise the usual words, such as true and
          false.'
        isOptional: true
        parameterType: STRING
      header:
        defaultValue: auto
        description: 'Whether a table has a header: true or false. Without one, its
          columns are 1, 2 and so on.'
        isOptional: true
        parameterType: STRING
      max_length:
        defaultValue: auto
        description: 'Most tokens in a row. auto: the longest row, up to the model''s
          context.'
        isOptional: true
        parameterType: STRING
      mix:
        defaultValue: ''
        description: 'More datasets to train on, each with its own columns and a weight:
          dataset=chat.jsonl,weight=0.2, or a list of such mappings in JSON or YAML.'
        isOptional: true
        parameterType: STRING
      model:
        description: The output of download_model, or any model location.
        parameterType: STRING
      on_bad_row:
        defaultValue: fail
        description: 'Stop at an unusable row, or drop and count it. One of: fail,
          skip.'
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
      shard_count:
        defaultValue: 1.0
        description: Steps that tokenise the data side by side. Each uses all of its
          cores.
        isOptional: true
        parameterType: NUMBER_INTEGER
      shard_index:
        defaultValue: -1.0
        description: 'Tokenise only this share of shard_count, from 0. -1: all rows,
          joining the shares that exist.'
        isOptional: true
        parameterType: NUMBER_INTEGER
      sheet:
        defaultValue: ''
        description: The sheet of an xlsx file that has several.
        isOptional: true
        parameterType: STRING
      special_tokens:
        defaultValue: text
        description: 'Whether a special token that a row spells out, such as <|im_end|>,
          stays text or becomes that token. One of: text, control.'
        isOptional: true
        parameterType: STRING
      system_prompt:
        defaultValue: ''
        description: A system message for every conversation, put before a row's own.
        isOptional: true
        parameterType: STRING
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
  outputDefinitions:
    artifacts:
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
        description: Counts of rows.
    parameters:
      data:
        description: The folder of the training and held-out shards, with report.json.
          Empty for a share.
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
